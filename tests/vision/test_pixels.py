"""Images as people have them decode to the clean picture, and bad ones are refused."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image

from stoker.errors import ImageError
from stoker.vision import pixels
from tests.support.models.seeing import base64_of, data_url, file_of, picture

CLEAN = picture(32, 16)
GREY = CLEAN.convert("L")
PNG = file_of(CLEAN)


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


def with_hole(mode, hole):
    image = CLEAN.convert(mode)
    image.paste(hole, (0, 0, 8, 8))
    return image


@pytest.mark.parametrize(
    ("file", "expected", "error"),
    [
        (file_of(CLEAN, "WEBP", lossless=True), CLEAN, 0),
        (file_of(CLEAN, "BMP"), CLEAN, 0),
        (file_of(CLEAN, "GIF", save_all=True, append_images=[picture(32, 16, seed=1)]), CLEAN, 0),
        (file_of(CLEAN, "JPEG", quality=100, subsampling=0), CLEAN, 5),
        (file_of(CLEAN.convert("CMYK"), "JPEG", quality=100), CLEAN, 5),
        (turned(), CLEAN, 0),
        (file_of(GREY), GREY, 0),
        (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
        (file_of(with_hole("RGBA", (0, 0, 0, 0))), with_hole("RGB", "white"), 0),
        (file_of(with_hole("RGB", (1, 2, 3)), transparency=(1, 2, 3)), with_hole("RGB", "white"), 0),
    ],
    ids=["WebP", "BMP", "animated", "JPEG", "CMYK", "EXIF", "grey", "16 bits", "alpha", "colour key"],
)
def test_a_file_decodes_to_what_a_viewer_shows(file, expected, error):
    np.testing.assert_allclose(np.asarray(pixels.decode(file), int), np.asarray(expected.convert("RGB")), atol=error)


def test_base64_is_read_in_every_spelling():
    spellings = [
        base64_of(PNG).rstrip("="),
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode(),
        data_url(PNG, "image/jpeg"),
        data_url(PNG, "application/octet-stream"),
        f"DATA:image/png;base64,{quote(base64_of(PNG), safe='')}",
    ]
    assert set(map(pixels.file_of, spellings)) == {PNG}


def test_a_thin_strip_is_padded_and_not_cut():
    decoded = pixels.decode(file_of(strip := picture(2, 1000)))
    assert decoded.size == (10, 1000) and decoded.crop((0, 0, 2, 1000)).tobytes() == strip.tobytes()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (PNG[:-40], "damaged"),
        (b"%PDF-1.4", "not a PNG"),
        (file_of(CLEAN, "TIFF"), "not a PNG"),
        (claiming(9000, 9000), "pixels"),
        (claiming(100_000, 100_000), "pixels"),
        (claiming(1, 10_000_000), "pixels"),
        ("https://example.invalid/a.png", "fetches no URL"),
        ("a.png", "opens no path"),
        ("data:image/png;base64,A", "Base64 is damaged"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_refused_with_its_reason(data, reason):
    with pytest.raises(ImageError, match=reason):
        pixels.decode(pixels.file_of(data))

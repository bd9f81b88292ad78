"""Decodes an image file, under limits, into the upright RGB picture that a viewer would show."""

import base64
import io
import re
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps

from stoker.errors import ImageError

MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000  # an 8K screen has 33 million, and a phone's photograph up to 50
# Pillow has dozens of other decoders, some of which start other programs.
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_MAX_ASPECT = 100  # Qwen's processor refuses a thinner strip than 1 to 200
_DATA_URL = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
_URL_OR_PATH = re.compile(r"[:.\\~]")  # none of these occurs in Base64
_NOT_FETCHED = "Stoker fetches no URL and opens no path for a request, so send the image itself, in Base64"


def file_of(data: str | bytes) -> bytes:
    """Returns the file that `data` holds. Text is Base64 or a data URL, whose media type is ignored."""
    if isinstance(data, str):
        start = found.end() if (found := _DATA_URL.match(data)) else 0
        if not data or (not start and _URL_OR_PATH.search(data[:4096])):
            raise ImageError(_NOT_FETCHED)
        try:
            data = base64.urlsafe_b64decode(unquote(data[start:]) + "==")  # which takes both alphabets, and line ends
        except ValueError:
            raise ImageError("Its Base64 is damaged") from None
    if len(data) > MAX_FILE_BYTES:
        raise ImageError(f"Its file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def decode(file: bytes) -> Image.Image:
    """An animation gives its first frame. The size is checked in the header, before a pixel is decoded."""
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as opened:
            if max(opened.width * opened.height, max(opened.size) ** 2 // _MAX_ASPECT) > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _padded(upright_rgb(opened))
    except Image.DecompressionBombError:
        raise ImageError(f"It is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ImageError("It is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except MemoryError:
        raise
    except Exception:  # Pillow's decoders raise errors with no common base class
        raise ImageError("Its file is damaged or cut short") from None


def upright_rgb(picture: Image.Image) -> Image.Image:
    """Applies the EXIF orientation, and shows what is transparent on white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip these values to 255, and not scale them
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    white = Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white


def _padded(picture: Image.Image) -> Image.Image:
    least = -(-max(picture.size) // _MAX_ASPECT)
    if min(picture.size) >= least:
        return picture
    return ImageOps.expand(picture, (0, 0, max(0, least - picture.width), max(0, least - picture.height)), "white")

import pytest

from stoker import StokerError
from stoker.checkpoint.locate import Location

PARTS = [f"BF16/Qwen3-30B-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = [
    "README.md",
    "mmproj-BF16.gguf",
    "mmproj-F32.gguf",
    "Qwen3-30B.f16.GGUF",
    "Qwen3-30B-Q2_K.gguf",
    "Qwen3-30B-Q2_K_L.gguf",
    "Qwen3-30B-UD-Q2_K_L.gguf",
    "Qwen3-30B-UD-IQ3_XXS.gguf",
    "Qwen3-30B-[v2]-Q8_0-imat.gguf",
    "base-Q4_0.gguf",
    "chat-Q4_0.gguf",
    *reversed(PARTS),
]


@pytest.fixture(autouse=True)
def published(hub):
    (hub.folder / "BF16").mkdir()
    for name in FILES:
        (hub.folder / name).write_text(name)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("BF16", PARTS),
        ("F16", ["Qwen3-30B.f16.GGUF"]),
        ("q2_k", ["Qwen3-30B-Q2_K.gguf"]),
        ("Q2_K_L", ["Qwen3-30B-Q2_K_L.gguf"]),
        ("UD-Q2_K_L", ["Qwen3-30B-UD-Q2_K_L.gguf"]),
        ("IQ3_XXS", ["Qwen3-30B-UD-IQ3_XXS.gguf"]),
        ("Q8_0", ["Qwen3-30B-[v2]-Q8_0-imat.gguf"]),
        ("chat-Q4_0.gguf", ["chat-Q4_0.gguf"]),
        (PARTS[1], PARTS),
    ],
)
def test_only_the_named_model_is_fetched(hub, quant, files):
    assert Location.find(f"owner/model:{quant}").download().read_text() == files[0]
    assert sorted(hub.downloads) == files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/model:F32", r"no GGUF 'F32'. It has BF16, Q2_K, Q2_K_L, Q4_0, Q8_0, UD-IQ3_XXS, UD-Q2_K_L, f16\.$"),
        ("owner/model:", "It has BF16"),
        ("owner/model:Q4_0", "base-Q4_0, chat-Q4_0"),
        ("owner/absent:BF16", "could not be downloaded"),
    ],
)
def test_an_unknown_or_ambiguous_name_downloads_nothing(hub, name, message):
    with pytest.raises(StokerError, match=message):
        Location.find(name)
    assert not hub.sent


def test_a_repository_without_gguf_files_is_refused(hub):
    for name in FILES[1:]:
        (hub.folder / name).unlink()
    with pytest.raises(StokerError, match="holds no GGUF"):
        Location.find("owner/model:BF16")

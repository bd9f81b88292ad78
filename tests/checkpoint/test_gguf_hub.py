import os

import pytest
from huggingface_hub import constants

from stoker import StokerError
from stoker.checkpoint.gguf.repository import drafter_kind
from stoker.checkpoint.locate import Location

PARTS = [f"BF16/Qwen3-30B-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
DRAFTERS = {
    "mtp-Qwen3-30B-Q2_K.gguf": "mtp",
    "MTP/Qwen3-30B-MTP-Q8_0.gguf": "mtp",
    "dflash-Qwen3-30B-Q8_0.gguf": "dflash",
    "EAGLE3-Qwen3-30B-F32.gguf": "eagle3",
    "BF16/dspark-Qwen3-30B-BF16.gguf": "dspark",
}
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
    "Qwen3-30B-MTP-Q5_0.gguf",
    "Qwen3-30B-Q6_K-imatrix.gguf",
    "Qwen3-30B-BF16-imatrix.gguf",
    "Qwen3-30B.imatrix.gguf",
    "imatrix-Q8_0.gguf",
    "ple-Qwen3-30B-Q8_0.gguf",
    *DRAFTERS,
    "base-Q4_0.gguf",
    "chat-Q4_0.gguf",
    *reversed(PARTS),
]


@pytest.fixture(autouse=True)
def published(hub):
    for name in FILES:
        (hub.folder / name).parent.mkdir(exist_ok=True)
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
        ("Q5_0", ["Qwen3-30B-MTP-Q5_0.gguf"]),
        ("Q6_K", ["Qwen3-30B-Q6_K-imatrix.gguf"]),
        (PARTS[1], PARTS),
    ],
)
def test_only_the_named_model_is_fetched(hub, quant, files):
    assert Location.find(f"owner/model:{quant}").download().read_text() == files[0]
    assert sorted(hub.downloads) == files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/model:F32", r"no GGUF 'F32'. It has BF16, Q2_K, Q2_K_L, Q4_0, Q5_0, Q6_K, Q8_0, UD-IQ3_XXS, UD-Q2"),
        ("owner/model:", "It has BF16"),
        ("owner/model:Q4_0", "base-Q4_0, chat-Q4_0"),
        ("owner/absent:BF16", "no such model. .*hf auth login"),
        ("owner/model", r"holds GGUF files. Name one, as in owner/model:BF16. It has BF16, .* UD-Q2_K_L, f16\.$"),
        ("owner/model:mtp-Qwen3-30B-Q2_K.gguf", "is a drafter, not a model"),
        ("https://huggingface.co/owner/model/tree/v2", "names the revision v2"),
        ("https://huggingface.co/owner", "not the address of a model"),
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


def test_a_gguf_repository_with_a_config_lists_its_types(hub):
    (hub.folder / "config.json").write_text("{}")
    with pytest.raises(StokerError, match=r"holds GGUF files.* It has BF16"):
        Location.find("owner/model").weight_files()


def test_drafters_are_told_from_models():
    assert {name: kind for name in FILES if (kind := drafter_kind(name))} == DRAFTERS


@pytest.mark.parametrize(
    "address",
    [
        "hf.co/owner/model:BF16",
        "hf://owner/model:bf16",
        "https://huggingface.co/owner/model/tree/main/BF16/",
        f"https://huggingface.co/owner/model/blob/main/{PARTS[1]}",
        f"HTTPS://www.HuggingFace.co/owner/model/resolve/main/{PARTS[0]}?download=true",
        f"huggingface.co/owner/model?show_file_info={PARTS[0].replace('/', '%2F')}",
    ],
)
def test_an_address_is_the_same_as_the_id(address):
    assert Location.find(address) == Location.find("owner/model:BF16")


@pytest.fixture(params=["offline", "503"])
def cut_off(request, hub, monkeypatch):
    target = (constants, "HF_HUB_OFFLINE") if request.param == "offline" else (hub, "is_down")
    return lambda: monkeypatch.setattr(*target, True)


def test_without_the_hub_the_newest_whole_download_is_used(hub, cut_off):
    downloads = []
    for seconds, commit in enumerate("bac"):
        hub.commit = 40 * commit
        downloads.append(Location.find("owner/model:BF16").download())
        os.utime(downloads[-1], (seconds, seconds), follow_symlinks=False)
    (downloads[-1].parents[1] / PARTS[1]).unlink()
    cut_off()
    assert Location.find("owner/model:bf16").config == downloads[1]
    with pytest.raises(StokerError, match=r"could not be downloaded from the hub: .*(offline|503)"):
        Location.find("owner/model:Q8_0")

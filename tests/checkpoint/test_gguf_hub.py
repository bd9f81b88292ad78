import pytest
from huggingface_hub.utils import filter_repo_objects

from stoker import LLM, Sampling, StokerError
from stoker.checkpoint import hub
from stoker.checkpoint.locate import Location
from tests.support.gguf_files import convert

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


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """Stands in for the hub's client, and lists the files that it was asked for."""
    names = []

    def snapshot_download(repo, allow_patterns):
        names.extend(sorted(filter_repo_objects(FILES, allow_patterns=allow_patterns)))
        return str(tmp_path)

    monkeypatch.setattr(hub, "list_repo_files", {"owner/model": FILES, "owner/plain": ["config.json"]}.__getitem__)
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    return names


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
def test_only_the_named_model_is_fetched(fetched, tmp_path, quant, files):
    assert Location.find(f"owner/model:{quant}") == Location(tmp_path / files[0], None, "owner/model")
    assert fetched == files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/model:F32", r"no GGUF 'F32'. It has BF16, Q2_K, Q2_K_L, Q4_0, Q8_0, UD-IQ3_XXS, UD-Q2_K_L, f16\.$"),
        ("owner/model:", "It has BF16"),
        ("owner/model:Q4_0", "base-Q4_0, chat-Q4_0"),
        ("owner/plain:BF16", "holds no GGUF"),
        ("owner/absent:BF16", "could not be downloaded"),
    ],
)
def test_a_name_that_picks_no_one_model_fetches_nothing(fetched, name, message):
    with pytest.raises(StokerError, match=message):
        Location.find(name)
    assert not fetched


def test_a_model_from_the_hub_answers(fetched, tiny_model, tmp_path):
    (tmp_path / "BF16").mkdir()
    convert(tiny_model).write(tmp_path / "BF16/Qwen3-30B-BF16.gguf", split_max_tensors=20)
    with LLM("owner/model:bf16", device="cpu") as llm:
        assert len(llm.generate(["Hello"], Sampling(max_tokens=3, ignore_eos=True))[0].token_ids) == 3

"""Vision towers that llama.cpp's own converter wrote, against transformers on the checkpoints that they came from."""

import shutil

import pytest
import transformers

from stoker import LLM, StokerError
from stoker.chat.tokenizer import Tokenizer
from tests.llama_cpp.test_converter import HYBRID, convert
from tests.support.models.hub import serving
from tests.support.models.seeing import picture, save_seeing_model, user
from tests.support.oracles.image_oracle import assert_sees_as_transformers
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import scored

pytestmark = pytest.mark.slow

CHAT = [user("Compare", picture(96, 40), "with", picture(40, 72, seed=1))]
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [5, 2, 1]}
CASES = {"qwen3_5_moe": (["--no-nextn"], HYBRID | {"rope_parameters": ROPE}), "gemma4": ([], {})}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each family has a folder with its checkpoint in `original`, and the two GGUF files."""
    root, commands = tmp_path_factory.mktemp("mmproj"), {}
    for family, (flags, overrides) in CASES.items():
        source = save_seeing_model(root / family / "original", family, **overrides)
        for name, more in (("tiny-BF16.gguf", flags), ("mmproj-BF16.gguf", ["--mmproj"])):
            commands[family + name] = [str(source), "--outfile", str(root / family / name), "--outtype", "bf16", *more]
    assert not convert(commands)
    return root


@pytest.fixture
def with_tokenizer(monkeypatch):
    """The converter writes no vocabulary for a tiny model, so the GGUF model is lent its original's."""

    def lend(folder):
        monkeypatch.setattr("stoker.planning.describe.Tokenizer", lambda _, *rest: Tokenizer(folder, *rest))

    return lend


@pytest.mark.parametrize("family", CASES)
@recording()
def test_a_tower_is_found_beside_its_model_and_matches_transformers(converted, family, with_tokenizer):
    with_tokenizer(original := converted / family / "original")
    with LLM(converted / family / "tiny-BF16.gguf", device="cpu", image_max_tokens=70) as llm:
        output = llm.chat(CHAT, scored(4))
    size = {"shortest_edge": 70 * 64, "longest_edge": 70 * 64}  # the file has no sizes, and these images are small
    qwen = transformers.Qwen2VLImageProcessorPil.from_pretrained(original, size=size) if family != "gemma4" else None
    assert_sees_as_transformers(original, CHAT, output, processor=qwen)


def test_a_named_tower_must_be_the_models(converted):
    with pytest.raises(StokerError, match="not this model's vision tower"):
        LLM(converted / "gemma4/tiny-BF16.gguf", device="cpu", mmproj=str(converted / "qwen3_5_moe/mmproj-BF16.gguf"))


@pytest.mark.parametrize("vision", [True, False])
def test_the_hub_gives_the_tower_with_its_model(converted, tmp_path, with_tokenizer, vision):
    with_tokenizer(converted / "qwen3_5_moe/original")
    shutil.copytree(converted / "qwen3_5_moe", tmp_path / "repository", ignore=shutil.ignore_patterns("original"))
    with (
        serving(tmp_path / "repository", tmp_path / "cache") as hub,
        LLM("owner/model:BF16", device="cpu", image_max_tokens=16, vision=vision) as llm,
    ):
        assert llm.chat(CHAT, scored(1)).token_ids
        assert ("<|image_pad|>" in llm.detokenize(llm.tokenize(CHAT))) is vision
    assert ("mmproj-BF16.gguf" in hub.downloads) is vision

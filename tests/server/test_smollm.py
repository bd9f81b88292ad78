"""A real dense model, SmolLM2, against transformers and through the server."""

import openai
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer as Backend

from tests.checkpoint.test_gguf_tokenizer import assert_same, through_gguf
from tests.server.conftest import serving
from tests.support.models.gguf_files import byte_level_vocabulary
from tests.support.models.vocabularies import texts
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, scored

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def running():
    with serving(SMOLLM, num_tokens=2048, moe_collect_stats=True) as running:
        yield running


@recording()
def test_smollm_matches_transformers(llm):
    prompts = [llm.tokenize(CHAT), llm.tokenize("def reverse(text):\n    # Returns the text backwards.\n")]
    assert_as_close_as_bf16(SMOLLM, prompts, llm.generate(prompts, scored(24, prompt_logprobs=None)))


def test_smollm_chats_and_refuses_tools(running):
    request = {"model": "tiny", "messages": CHAT, "temperature": 0, "max_tokens": 200}
    [choice] = running.client.chat.completions.create(**request).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="cannot use tools"):
        running.client.chat.completions.create(**request, tools=[{"type": "function", "function": {"name": "f"}}])


def test_the_server_has_no_figures_of_experts(http):
    metrics = http.get("/metrics").text
    assert "kv_cache" in metrics and "stoker:expert" not in metrics
    assert http.get("/page/figures").json()["routing"] is None


def test_its_vocabulary_in_gguf_tokenizes_as_the_original(tmp_path):
    folder = snapshot_download(SMOLLM, allow_patterns=["token*.json"], local_dir=tmp_path / "original")
    ours = through_gguf(tmp_path, byte_level_vocabulary(tmp_path / "original", "smollm"))
    assert_same(ours, Backend.from_file(f"{folder}/tokenizer.json"), texts())

"""The tokenizers that come without a tokenizer.json: Kimi's tiktoken file, and the largest families' GGUF files."""

import json
from base64 import b64encode

import pytest
from gguf import TokenType
from transformers import GemmaTokenizer, GPT2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from stoker import StokerError
from stoker.chat.gguf_tokenizer import gguf_end_ids
from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.gguf.file import GgufFile
from tests.support.models.gguf_files import BYTE_VOCABULARY, Contents
from tests.support.models.vocabularies import SAMPLES, texts, trained_byte_level, trained_pieces

CONTEXT = 100_000


def through_gguf(folder, architecture="any", **values):
    values = BYTE_VOCABULARY | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    [path] = Contents(architecture, values, {}).write(folder / "vocabulary.gguf")
    metadata = GgufFile.open(path).metadata
    return Tokenizer(metadata, len(values["tokenizer.ggml.tokens"]), gguf_end_ids(metadata), False)


def followed_by(*tokens):
    """Returns the byte vocabulary, with these control tokens from id 256."""
    return {
        "tokens": [*BYTE_VOCABULARY["tokenizer.ggml.tokens"], *tokens],
        "token_type": [*BYTE_VOCABULARY["tokenizer.ggml.token_type"], *[int(TokenType.CONTROL)] * len(tokens)],
    }


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-v3", "camelCase|'s| |123|4| a|中文のカ|(x|):/\n"),
        ("joyai-llm", "camelCase|'s| |123|4| a|中文のカ|(x|):/\n"),
        ("glm4", "camelCase|'s| |123|4| a中文のカ|(x|):/\n"),
        ("kimi-k2", "camel|Case's| |123|4| a|中文|のカ|(x|):\n|/"),
    ],
)
def test_pre_tokenizer_splits_words_by_the_pattern_of_its_family(tmp_path, pre, words):
    text = words.replace("|", "")
    found = through_gguf(tmp_path, pre=pre).backend.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in found) == words


@pytest.mark.parametrize(("pre", "ends"), [("glm4", {256, 257}), ("kimi-k2", {258}), ("deepseek-v3", set())])
def test_family_end_tokens_apply_only_to_that_family(tmp_path, pre, ends):
    assert (
        through_gguf(tmp_path, pre=pre, **followed_by("<|user|>", "<|observation|>", "[EOS]")).end_ids == {255} | ends
    )


def test_gemma4_gguf_tokenizer_matches_transformers(tmp_path):
    values, merges = trained_pieces()
    tokens = ["<unk>", "<bos>", "<eos>", *values["tokenizer.ggml.tokens"][3:], "<turn|>", "<|tool_response>"]
    original = GemmaTokenizer({token: id_ for id_, token in enumerate(tokens)}, merges, add_bos_token=True)
    kinds = [*values["tokenizer.ggml.token_type"], int(TokenType.CONTROL), int(TokenType.USER_DEFINED)]
    given = {"tokens": tokens, "token_type": kinds, "merges": list(map(" ".join, merges)), "add_bos_token": False}
    ours = through_gguf(tmp_path, model="gemma4", bos_token_id=1, eos_token_id=2, **given)
    for text in SAMPLES:
        assert ours.encode(text, CONTEXT) == original.encode(text)
        assert ours.decode(original.encode(text)) == "<bos>" + text
    assert ours.end_ids == {2, len(tokens) - 2, len(tokens) - 1}
    assert ours.with_special_tokens([7, 8]) == [1, 7, 8]


def test_deepseek_v4_gguf_without_a_template_gets_the_bundled_one(tmp_path):
    ours = through_gguf(tmp_path, "deepseek4")
    assert "[Hi]" in ours.render([{"role": "user", "content": [{"type": "text", "text": "[Hi]"}]}], [], True)
    assert not through_gguf(tmp_path, "deepseek2").chat_template


@pytest.fixture(scope="module")
def ranks():
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = trained_byte_level(GPT2Tokenizer).backend_tokenizer.get_vocab(with_added_tokens=False)
    return {bytes(map(byte_of.get, piece)): rank for rank, piece in enumerate(sorted(vocabulary, key=vocabulary.get))}


@pytest.fixture
def kimi(tmp_path, ranks):
    (tmp_path / "tiktoken.model").write_text("".join(f"{b64encode(p).decode()} {rank}\n" for p, rank in ranks.items()))
    added = {len(ranks): {"content": "[EOS]", "special": True}, len(ranks) + 5: {"content": "<t>", "special": False}}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('This must not run.')")
    (tmp_path / "chat_template.jinja").write_text("<t>{{ eos_token }}", "utf-8-sig")
    return tmp_path


def test_tiktoken_file_matches_the_transformers_converter(kimi, ranks, monkeypatch):
    ours = Tokenizer(kimi, len(ranks) + 6, set(), False)
    monkeypatch.setattr(TikTokenConverter, "load_tiktoken_bpe", staticmethod(lambda _: ranks))  # it needs tiktoken
    theirs = TikTokenConverter().converted()
    theirs.pre_tokenizer = ours.backend.pre_tokenizer
    for text in texts():
        assert ours.encode(text, CONTEXT) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text, CONTEXT)) == text
    ids = ours.encode_chat([{"role": "user", "content": ""}], CONTEXT)
    assert (ids, ours.backend.decode(ids), ours.end_ids) == ([len(ranks) + 5, len(ranks)], "<t>", {len(ranks)})


def test_tokenizer_json_is_preferred_to_a_tiktoken_file(kimi):
    GPT2Tokenizer({"b": 0, "a": 1}, []).save_pretrained(kimi)
    assert Tokenizer(kimi, 10, set(), False).encode("ab", CONTEXT) == [1, 0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tiktoken.model", "<html>", "tiktoken file"),
        ("tiktoken.model", "YQ== 0\nYg== 2\n", "missing"),
        ("tokenizer_config.json", "{}", "added_tokens_decoder"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"999999999": {}}}', "does not follow"),
    ],
)
def test_broken_tiktoken_tokenizer_is_refused(kimi, name, content, cause):
    (kimi / name).write_text(content)
    with pytest.raises(StokerError, match=cause):
        Tokenizer(kimi, 10, set(), False)

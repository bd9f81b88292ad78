import pytest
from gguf import TokenType
from tokenizers import Tokenizer as Backend
from transformers import (
    AutoTokenizer,
    GPT2Tokenizer,
    GPTNeoXTokenizer,
    LlamaTokenizer,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)

from stoker.chat.gguf_tokenizer import gguf_end_ids
from stoker.chat.text_stream import TextStream
from stoker.chat.tokenizer import NoChatTemplateError, Tokenizer
from stoker.checkpoint.gguf.file import GgufFile
from tests.support.models.gguf_files import BYTE_VOCABULARY, Contents, byte_level_vocabulary
from tests.support.models.vocabularies import SAMPLES, texts, trained_byte_level, trained_pieces

CONTEXT = 100_000
CHATS = [
    [{"role": "user", "content": SAMPLES[0]}],
    [
        {"role": role, "content": text}
        for role, text in zip(["system", "user", "assistant", "user"], SAMPLES, strict=False)
    ],
]


def through_gguf(folder, values):
    [path] = Contents("any", values, {}).write(folder / "vocabulary.gguf")
    metadata = GgufFile.open(path).metadata
    return Tokenizer(metadata, len(values["tokenizer.ggml.tokens"]), gguf_end_ids(metadata), False)


def assert_same(ours, theirs, texts):
    for text in texts:
        ids = theirs.encode(text).ids
        assert ours.encode(text, CONTEXT) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)
        assert ours.backend.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


def test_granite_tokenizes_and_chats_as_its_original(tiny_chat_model, tmp_path):
    ours = through_gguf(tmp_path, byte_level_vocabulary(tiny_chat_model, "refact"))
    assert_same(ours, Backend.from_file(str(tiny_chat_model / "tokenizer.json")), texts())
    original = AutoTokenizer.from_pretrained(tiny_chat_model)
    for chat in CHATS:
        assert (
            ours.encode_chat(chat, CONTEXT) == original.apply_chat_template(chat, add_generation_prompt=True).input_ids
        )
    assert ours.end_ids == {0}


@pytest.mark.parametrize(
    ("pre", "kind"),
    [("gpt-2", GPT2Tokenizer), ("olmo", GPTNeoXTokenizer), ("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)],
)
def test_each_pre_tokenizer_matches_its_transformers_tokenizer(tmp_path, pre, kind):
    original = trained_byte_level(kind)
    original.save_pretrained(tmp_path)
    assert_same(through_gguf(tmp_path, byte_level_vocabulary(tmp_path, pre)), original.backend_tokenizer, texts())


@pytest.fixture(scope="module")
def pieces():
    return trained_pieces()


def test_sentencepiece_recovers_the_merges_from_the_scores(pieces, tmp_path):
    values, merges = pieces
    vocabulary = {token: id_ for id_, token in enumerate(values["tokenizer.ggml.tokens"])}
    original = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    assert_same(through_gguf(tmp_path, values), original.backend_tokenizer, SAMPLES)


def test_sentencepiece_chats_with_one_bos_and_streams_its_spaces(pieces, tmp_path):
    ours = through_gguf(tmp_path, pieces[0])
    assert ours.encode_chat([{"role": "user", "content": "Hi"}], CONTEXT) == [
        *ours.encode("[INST] Hi [/INST]", CONTEXT),
        2,
    ]
    prompt, whole = ours.encode("the object", CONTEXT), ours.encode("the object is 🙂 here", CONTEXT)
    stream = TextStream(ours, prompt, [])
    assert "".join(map(stream.add, whole[len(prompt) :])) + stream.finish() == " is 🙂 here"


def test_sentencepiece_without_bos_or_a_leading_space(pieces, tmp_path):
    changes = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_space_prefix": False}
    ours = through_gguf(tmp_path, pieces[0] | changes)
    assert ours.encode("a", CONTEXT) == [pieces[0]["tokenizer.ggml.tokens"].index("a")]
    assert ours.decode(ours.encode(" a", CONTEXT)) == " a"


def extended(tokens, **values):
    """Returns the byte vocabulary with these tokens added from id 256."""
    return BYTE_VOCABULARY | {
        "tokenizer.ggml.tokens": [*BYTE_VOCABULARY["tokenizer.ggml.tokens"], *tokens],
        "tokenizer.ggml.token_type": [*BYTE_VOCABULARY["tokenizer.ggml.token_type"], *map(int, tokens.values())],
        **{f"tokenizer.ggml.{key}": value for key, value in values.items()},
    }


def test_end_of_turn_tokens_stop_and_padding_decodes_to_nothing(tmp_path):
    tokens = dict.fromkeys(["<|im_start|>", "<|im_end|>", "<turn>"], TokenType.CONTROL)
    tokens |= {"</s>": TokenType.NORMAL, "[PAD260]": TokenType.UNUSED}
    ours = through_gguf(tmp_path, extended(tokens, eos_token_id=257, eot_token_id=258))
    assert ours.end_ids == {255, 257, 258}
    assert ours.decode([254, 260, 256]) == "he<|im_start|>"
    with pytest.raises(NoChatTemplateError):
        ours.encode_chat(CHATS[0], CONTEXT)


def test_gpt_oss_stops_at_an_answer_or_a_call_but_not_after_its_reasoning(tmp_path):
    tokens = dict.fromkeys(["<|return|>", "<|end|>", "<|call|>"], TokenType.CONTROL)
    assert through_gguf(tmp_path, extended(tokens, pre="gpt-4o")).end_ids == {255, 256, 258}


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        ({"pre": "qwen2"}, [254, 254]),
        ({"pre": "qwen2", "add_bos_token": True}, [255, 254, 254]),
        ({"pre": "gpt-4o"}, [256]),
        ({"pre": "llama-bpe"}, [255, 256]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [256]),
    ],
)
def test_bos_and_whole_words_follow_the_file_and_its_pre_tokenizer(tmp_path, values, ids):
    ours = through_gguf(tmp_path, extended({"hehe": TokenType.NORMAL}, bos_token_id=255, **values))
    assert ours.encode("hehe", CONTEXT) == ids

"""`TextStream` gives the same text as decoding all tokens at once, up to a stop string."""

import random

import pytest

from stoker.chat.text_stream import TextStream
from stoker.chat.tokenizer import Tokenizer

TEXT = "Zwölf 🐍🧵 Boxkämpfer, 你好世界; ababac END of it"


@pytest.fixture(scope="module")
def tokenizer(tiny_chat_model):
    return Tokenizer(tiny_chat_model, 49155, set(), False)


def streamed(tokenizer, tokens, stops=(), prompt=(100,)):
    stream, found = TextStream(tokenizer, prompt, stops), []
    for token in tokens:
        found.append(stream.add(token))
        if stream.stopped:
            break
    return [*found, stream.finish()]


def test_every_stop_string_cuts_where_it_first_appears(tokenizer):
    tokens = tokenizer.encode(TEXT, 100)
    for start in range(len(TEXT)):
        for stop in (TEXT[start : start + size] for size in (1, 4, 11)):
            assert "".join(streamed(tokenizer, tokens, [stop, "of it!"])) == TEXT[: TEXT.index(stop)]


def test_characters_are_never_split_and_held_text_is_flushed(tokenizer):
    found = streamed(tokenizer, tokenizer.encode(TEXT, 100), ["of it!"])
    assert "".join(found) == TEXT
    assert found[-1] == "of it"


def test_streamed_text_of_random_tokens_matches_decode(tokenizer):
    rng = random.Random(0)
    for _ in range(200):  # the low ids are single bytes, most of them invalid alone
        prompt, tokens = (rng.choices(range(19, 400), k=count) for count in (5, 12))
        assert "".join(streamed(tokenizer, tokens, prompt=prompt)) == tokenizer.decode(tokens)


def test_long_runs_of_invalid_bytes_match_decode_with_a_bounded_buffer(tokenizer):
    rng, (lead, middle, last) = random.Random(0), tokenizer.ids_of("ä½ł")  # the bytes of 你
    for _ in range(100):
        strays = [rng.choices([lead, middle, 0], [9, 1, 3], k=rng.randrange(80)) for _ in range(4)]
        tokens = [token for run in strays for token in (*run, lead, middle, last)]
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.backend.decode(tokens)
    for token in (0, lead):
        stream = TextStream(tokenizer, [100], ())
        for _ in range(200):
            stream.add(token)
        assert len(stream._undecoded) < 40

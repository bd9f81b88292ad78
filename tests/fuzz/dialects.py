"""Fuzz targets for the parsers of a model's answers, and for the dialects' handling of a tool's schema."""

from itertools import pairwise

from llguidance import LLTokenizer
from transformers import GPT2Tokenizer

from stoker.chat.conversation import Message, Tool
from stoker.chat.dialects import DIALECTS
from stoker.chat.grammar.lark import LarkWriter
from tests.chat.test_parsing import CASES
from tests.fuzz import mutations
from tests.support.answers import TYPED, read
from tests.support.models.chat_models import CALLS, WEATHER
from tests.support.models.gguf_files import BYTE_VOCABULARY

_NESTED = {
    "type": "array",
    "minItems": 1,
    "maxItems": 3,
    "items": {"oneOf": [WEATHER, {"const": {"a": [1]}}, {"allOf": [{"$ref": "#"}]}], "default": 1},
}


def answers(folder):
    texts = {name: [CALLS[name], *(text for text, _ in CASES[name])] for name in CALLS}

    def attempt(rng):
        name = rng.choice(sorted(texts))
        text = mutations.of_text(rng, texts[name])
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, len(text) // 4])))
        settings = {name: rng.random() < 0.5 for name in ("streams", "is_cut", "is_reasoning")}
        events = read(name, [text[start:end] for start, end in pairwise([0, *cuts, len(text)])], **settings)
        assert events == read(name, [text], **settings), "the events depend on the cuts"
        for event in events:
            "".join(vars(event).values()).encode()

    return attempt


def schemas(folder):
    tokens = GPT2Tokenizer({token: id_ for id_, token in enumerate(BYTE_VOCABULARY["tokenizer.ggml.tokens"])}, [])
    vocabulary = LLTokenizer(tokens.backend_tokenizer.to_str())
    schema = TYPED | WEATHER | {"properties": TYPED["properties"] | WEATHER["properties"] | {"days": _NESTED}}

    def attempt(rng):
        name = rng.choice(sorted(CALLS))
        tool = Tool("weather", parameters=mutations.of_tree(rng, schema), strict=rng.random() < 0.5)
        read(name, [CALLS[name]], tools={tool.name: tool})
        DIALECTS[name].for_template([Message("user", "Hi")], [tool])
        DIALECTS[name].calls(LarkWriter(vocabulary), [tool], many=True)

    return attempt

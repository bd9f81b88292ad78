"""Awkward texts, and small vocabularies that the `tokenizers` package trains on them."""

import json
import random
from pathlib import Path

from tokenizers import SentencePieceBPETokenizer
from transformers import GPT2Tokenizer

SAMPLES = [
    "Hello, world! It's 2024; they'RE here, and we'll pay $1234567.89.",
    "camelCase HTTPServer's URLs, I'D say:/\n//usr/bin",
    "def f(x):\n\tif x:\r\n        return  1\n\n\n    12 + 3.5e10   \n",
    "naïve cafe\u0301 A\u030a ½ ²³ ٣٤ Ⅷ \u00a0\u2003 \x00\x7f",
    "日本語のテキスト、中文。한국어 Привет мир مرحبا नमस्ते",
    "🙂👩\u200d👩\u200d👧 🇫🇷",
    "<|start_of_role|>user<|end_of_role|> hi <|end_of_text|>\n<|tool_call|><fim_prefix><|end_of <think>a</think>",
    Path(json.__file__).read_text(),
]


def texts():
    generator, joined = random.Random(0), " ".join(SAMPLES[:-1])
    starts = [[generator.randrange(len(joined)) for _ in range(8)] for _ in range(200)]
    return [*SAMPLES, "", " ", "  a", *("".join(joined[at : at + 7] for at in each) for each in starts)]


def trained_byte_level(kind):
    """Trains a BPE on unsplit lines, so that it has merges across any boundary that a pre-tokenizer could miss."""
    trained = GPT2Tokenizer()
    trained.backend_tokenizer.pre_tokenizer.use_regex = False
    trained = trained.train_new_from_iterator([texts()], 3000, show_progress=False)
    model = json.loads(trained.backend_tokenizer.to_str())["model"]
    assert any("aĠ" in token for token in model["vocab"])
    tokenizer = kind(vocab=model["vocab"], merges=[tuple(merge) for merge in model["merges"]])
    tokenizer.add_tokens(["<think>", "</think>", "   "])
    return tokenizer


def trained_pieces():
    """Returns the GGUF keys of a trained SentencePiece vocabulary, and its merges."""
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator([*SAMPLES[:2], SAMPLES[-1]], 800, special_tokens=[], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *sorted(model["vocab"], key=model["vocab"].get),
    ]
    values = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(id_) for id_ in range(len(tokens))],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(model["vocab"]),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]{{ eos_token }}",
    }
    return values, [tuple(merge) for merge in model["merges"]]

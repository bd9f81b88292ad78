"""Fuzz targets for the readers of checkpoints and tokenizers, called as start-up calls them."""

import json
from base64 import b64encode
from dataclasses import replace
from unittest.mock import patch

from stoker.chat.gguf_tokenizer import gguf_end_ids
from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.fuzz import mutations
from tests.support.models.checkpoints import plain_nvfp4, quantise, save_tiny
from tests.support.models.gguf_conversion import ARCHITECTURES
from tests.support.models.gguf_files import BYTE_VOCABULARY, convert
from tests.support.models.gguf_large_families import CONVERTERS
from tests.support.models.vocabularies import SAMPLES, trained_pieces

# more tokens would take up most of the header
_FEW_TOKENS = {"tokens": ["h", "e", "he"], "token_type": [1, 1, 1], "eos_token_id": 0}


def _describe(path):
    describe(str(path), Options(), Device("cpu"))


def _use(tokenizer):
    """Encodes and decodes some text. The template is not rendered, since nothing bounds what a Jinja program writes."""
    tokenizer.decode(tokenizer.encode(" ".join(SAMPLES[:-1]), 10_000))


def gguf_header(folder):
    contents = convert(save_tiny(folder, "qwen3_moe", num_hidden_layers=1, num_experts=2))
    contents.values |= {f"tokenizer.ggml.{key}": value for key, value in _FEW_TOKENS.items()}
    contents.values |= {"{arch}.vocab_size": 256, "general.alignment": 32}
    [path] = contents.write(folder / "model.gguf")
    data, end = path.read_bytes(), min(tensor.offset for tensor in read_header(path).tensors)

    def attempt(rng):
        path.write_bytes(mutations.of_bytes(rng, data, end))
        _describe(path)

    return attempt


def gguf_keys(folder):
    """Mutates every family's metadata. The header is changed after parsing, to avoid writing the tensors again."""
    paths = [
        convert(save_tiny(folder / family, family)).write(folder / f"{family}.gguf")[0]
        for family in (*ARCHITECTURES, *CONVERTERS)
    ]

    def attempt(rng):
        header = read_header(path := rng.choice(paths))
        changed = replace(header, values=mutations.of_keys(rng, header.values))
        with patch("stoker.checkpoint.gguf.file.read_header", lambda _: changed):
            _describe(path)

    return attempt


def gguf_tokenizer(folder):
    pieces, merges = trained_pieces()
    spaced = pieces | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": list(map(" ".join, merges))}
    flags = {f"tokenizer.ggml.add_{name}": True for name in ("bos_token", "eos_token", "space_prefix")}

    def attempt(rng):
        values = mutations.of_keys(rng, rng.choice([BYTE_VOCABULARY, pieces, spaced]) | rng.choice([{}, flags]))
        metadata = Metadata(folder, values | {"general.architecture": "any"})
        _use(Tokenizer(metadata, 2000, gguf_end_ids(metadata), False))

    return attempt


def tiktoken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"he", b"the", b" the"]
    ranks = b"".join(b"%s %d\n" % (b64encode(piece), rank) for rank, piece in enumerate(pieces))
    added = {"259": {"content": "[EOS]", "special": True}, "262": {"content": "<t>", "special": False}}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]", "bos_token": {"content": "<t>"}}
    config = json.dumps(config | {"chat_template": "<t>{{ messages[0].content }}{{ eos_token }}"}).encode()

    def attempt(rng):
        longer = ranks.replace(b"IHRoZQ==", b64encode(b"e" * rng.choice([2, mutations.MOST_REPEATED * 2])))
        files = (mutations.of_bytes(rng, ranks), config), (ranks, mutations.of_json(rng, config)), (longer, config)
        for name, data in zip(("tiktoken.model", "tokenizer_config.json"), *rng.choices(files, [9, 9, 1]), strict=True):
            (folder / name).write_bytes(data)
        _use(Tokenizer(folder, 300, set(), False))

    return attempt


def safetensors(folder):
    model = save_tiny(folder, "qwen3_moe", num_hidden_layers=1, num_experts=2)
    packed, _ = quantise(model, plain_nvfp4)
    files = [(path, path.read_bytes()) for path in (model / "model.safetensors", packed / "model.safetensors")]

    def attempt(rng):
        path, data = rng.choice(files)
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutations.of_json(rng, data[8:end])
        whole = len(header).to_bytes(8, "little") + header + data[end:]
        path.write_bytes(whole if rng.random() < 0.9 else mutations.of_bytes(rng, data, 16))
        _describe(path.parent)

    return attempt

"""GGUF files of transformers' checkpoints, written by the `gguf` package."""

import json
import math
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from gguf import TokenType
from safetensors.torch import load_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig

from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, NewerType
from tests.support.models.gguf_conversion import ARCHITECTURES, tensors_of, values_of
from tests.support.models.gguf_large_families import CONVERTERS

BYTE_VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*sorted(pre_tokenizers.ByteLevel.alphabet())[:254], "he", "<|endoftext|>"],
    "tokenizer.ggml.token_type": [1] * 255 + [3],
    "tokenizer.ggml.merges": ["h e"],
    "tokenizer.ggml.eos_token_id": 255,
}


@dataclass
class Contents:
    """The keys and tensors of a GGUF file, which tests can edit before writing it."""

    architecture: str
    values: dict
    tensors: dict

    def write(self, path, type_of=lambda name: Type.BF16, **splitting):
        """Writes the file, and returns its parts. F32 is used where llama.cpp needs it. Arrays are not converted."""
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for key, value in self.values.items():
            key = key.format(arch=self.architecture)
            if isinstance(value, np.ndarray):
                writer.add_key_value(key, value.tolist(), ValueType.ARRAY, ValueType[value.dtype.name.upper()])
            else:
                writer.add_key_value(key, value, ValueType.UINT32 if type(value) is int else ValueType.get_type(value))
        for name, tensor in self.tensors.items():
            type_ = type_of(name)
            if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
                tensor, type_ = tensor.int().numpy(), Type.I32
            elif isinstance(tensor, torch.Tensor):
                if tensor.ndim == 1 or re.search("ffn_gate_inp|conv1d|bias", name):
                    type_ = Type.F32
                tensor = gguf.quantize(tensor.float().contiguous().numpy(), type_)
            add_tensor(writer, name, tensor, type_)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)

    def add_drafting_block(self):
        """Appends an MTP block, copied from the full-attention layer 1."""
        count, hidden = self.values["{arch}.block_count"], self.values["{arch}.embedding_length"]
        self.values |= {"{arch}.block_count": count + 1, "{arch}.nextn_predict_layers": 1}
        block = {name.removeprefix("blk.1."): each for name, each in self.tensors.items() if name.startswith("blk.1.")}
        block["nextn.eh_proj.weight"] = torch.ones(hidden, 2 * hidden)
        block["nextn.enorm.weight"] = block["nextn.hnorm.weight"] = torch.ones(hidden)
        self.tensors |= {f"blk.{count}.{name}": each for name, each in block.items()}

    def fuse_gate_and_up(self):
        for name in [name for name in self.tensors if "ffn_gate_exps" in name]:
            halves = self.tensors.pop(name), self.tensors.pop(name.replace("gate", "up"))
            self.tensors[name.replace("gate", "gate_up")] = torch.cat(halves, dim=1)


def add_tensor(writer, name, array, type_):
    """The writer works out a shape only for unsigned bytes, which it cannot do for a type that it does not know."""
    if not isinstance(type_, NewerType):
        return writer.add_tensor(name, array, raw_dtype=type_)
    weights, size = BLOCK_SIZES[type_]
    return writer.add_tensor(name, array.view(np.int8), (*array.shape[:-1], array.shape[-1] // size * weights), type_)


def dequantize(blocks, type_):
    """Decodes with the `gguf` package, or for a type that it lacks, as llama.cpp's source defines that type."""
    if type_ == NewerType.F8_E4M3:
        return torch.tensor(blocks).view(torch.float8_e4m3fn).float().numpy()
    if type_ == NewerType.Q2_0:
        each = np.ascontiguousarray(blocks).reshape(-1, 18)
        codes = each[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
        weights = (codes.reshape(-1, 64).astype(np.float32) - 1) * each[:, :2].copy().view(np.float16)
        return weights.reshape(*blocks.shape[:-1], -1)
    return gguf.dequantize(blocks, type_)


def random_blocks(type_, *shape, seed=0):
    """Returns random bytes for a quantised tensor, in blocks whose weights are all finite and under 100."""
    weights, size = BLOCK_SIZES[type_]
    generator, blocks = np.random.default_rng(seed), np.empty((0, size), np.uint8)
    count = math.prod(shape) // weights
    while len(blocks) < count:
        drawn = generator.integers(0, 256, (count, size), np.uint8)
        with np.errstate(all="ignore"):
            blocks = np.concatenate([blocks, drawn[(np.abs(dequantize(drawn, type_)) < 100).all(1)]])
    return blocks[:count].reshape(*shape[:-1], -1)


def convert(folder, **variant):
    config = AutoConfig.from_pretrained(folder)
    published = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    return contents_of(config, published, **variant)


def contents_of(config, published, **variant):
    if converter := CONVERTERS.get(config.model_type):
        values, tensors = converter(config, published, **variant)
        return Contents(converter.__name__, values | BYTE_VOCABULARY, tensors)
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    return Contents(architecture, values_of(config) | BYTE_VOCABULARY, tensors_of(config, published))


def byte_level_vocabulary(folder, pre):
    """Returns the GGUF keys for the byte-level tokenizer that is saved in `folder`."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    types = {text: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    writer = gguf.GGUFWriter(None, "")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([int(types.get(token, TokenType.NORMAL)) for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    return {key: entry.value for key, entry in writer.kv_data[0].items() if key.startswith("tokenizer.")}

"""GGUF files of transformers' checkpoints, written by the `gguf` package and named by its own tensor map."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors.torch import load_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig

ARCHITECTURES = {
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "olmoe": gguf.MODEL_ARCH.OLMOE,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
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
    """What a file will hold, for tests to edit first."""

    architecture: str
    values: dict
    tensors: dict

    def write(self, path, type_of=lambda name: Type.BF16, **splitting):
        """Returns the parts. Vectors and routers are F32, as llama.cpp has them. Arrays are written as they are."""
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for key, value in self.values.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.format(arch=self.architecture), value, kind)
        for name, tensor in self.tensors.items():
            type_ = Type.F32 if tensor.ndim == 1 or "ffn_gate_inp" in name else type_of(name)
            if isinstance(tensor, torch.Tensor):
                tensor = gguf.quantize(tensor.float().contiguous().numpy(), type_)
            writer.add_tensor(name, tensor, raw_dtype=type_)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)

    def fuse_gate_and_up(self):
        for name in [name for name in self.tensors if "ffn_gate_exps" in name]:
            halves = self.tensors.pop(name), self.tensors.pop(name.replace("gate", "up"))
            self.tensors[name.replace("gate", "gate_up")] = torch.cat(halves, dim=1)


def random_blocks(type_, *shape, seed=0):
    """Random bytes of a tensor, in blocks whose weights are all finite and under 100."""
    weights, size = gguf.GGML_QUANT_SIZES[type_]
    generator, blocks = np.random.default_rng(seed), np.empty((0, size), np.uint8)
    count = math.prod(shape) // weights
    while len(blocks) < count:
        drawn = generator.integers(0, 256, (count, size), np.uint8)
        with np.errstate(all="ignore"):
            blocks = np.concatenate([blocks, drawn[(np.abs(gguf.dequantize(drawn, type_)) < 100).all(1)]])
    return blocks[:count].reshape(*shape[:-1], -1)


def convert(folder):
    config = AutoConfig.from_pretrained(folder)
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    return Contents(architecture, _values(config) | BYTE_VOCABULARY, _tensors(folder, config))


def byte_level_vocabulary(folder, pre):
    """The keys for a saved tokenizer."""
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


def _values(config):
    keys, rope = gguf.Keys, config.rope_parameters
    values = {
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.LLM.EXPERT_COUNT: config.num_local_experts,
        keys.LLM.EXPERT_USED_COUNT: config.num_experts_per_tok,
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
    }
    if rope["rope_type"] != "default":
        values |= {keys.Rope.SCALING_TYPE: rope["rope_type"], keys.Rope.SCALING_FACTOR: rope["factor"]}
    if rope["rope_type"] == "yarn":
        values[keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
    if config.model_type == "qwen3_moe":
        values[keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = config.moe_intermediate_size
        values[keys.Attention.KEY_LENGTH] = values[keys.Attention.VALUE_LENGTH] = config.head_dim
    if config.model_type == "granitemoe":
        values[keys.Attention.SCALE] = config.attention_multiplier
        values[keys.LLM.EMBEDDING_SCALE] = config.embedding_multiplier
        values[keys.LLM.RESIDUAL_SCALE] = config.residual_multiplier
        values[keys.LLM.LOGIT_SCALE] = config.logits_scaling
    return values


def _tensors(folder, config):
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    tensors, experts = {}, defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if match := re.fullmatch(r"(.+\.experts)\.(\d+)(\..+)", name):
            stack = (match[1] + match[3]).replace("model.layers", "layers").replace("block_sparse_moe", "feed_forward")
            experts[stack if config.model_type == "mixtral" else match[1] + match[3]][int(match[2])] = tensor
        elif "input_linear" in name:
            for projection, half in zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=1), strict=True):
                tensors[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{projection}")] = half
        elif config.model_type in ("granitemoe", "mixtral") and re.search(r"\.[qk]_proj", name):
            head = config.hidden_size // config.num_attention_heads
            order = [row - row % head + row % head // 2 + row % 2 * head // 2 for row in range(len(tensor))]
            tensors[name] = tensor[order]
        else:
            tensors[name] = tensor
    tensors |= {name: torch.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}
    return {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}

"""Writes workload G or F: a model at its real shape, with random weights, as a GGUF file that any engine can load.

G is Qwen3.6-35B-A3B. Its experts are Q4_K, its output matrix is Q6_K and the rest is Q8_0, as in the usual downloads.
F is Qwen3.8-Flash-Next. Its experts are Q2_0, its dense matrices are Q8_0 wherever llama-quantize would make them so,
and its n-gram table is IQ4_NL, cut to 2 GiB.

The embedding outweighs what the layers add, so a token's routes follow from its id, and every engine sees the same
skew. That skew is fitted, not measured: the busiest 22% of the experts take about 80% of the routes. It also makes the
next layer's routes fully predictable, so run these models with --no-moe-prefetch.
"""

import argparse
import math
import os
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.workloads.vocabulary import add_tokenizer
from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, NewerType, TensorType

_SKEW = 0.85  # the standard deviation of the routers' biases
_ATTENTION_INTERVAL = 4  # every fourth layer has attention, and the others have DeltaNet
_READS, _ADDS = 3e-4, 2e-6  # the Q8_0 scales of a matrix that reads the hidden state, and of one that adds to it
_EXPERT_SCALES: dict[TensorType, tuple[float, float]] = {Type.Q4_K: (8e-5, 4e-6), NewerType.Q2_0: (1e-2, 5e-4)}

# Flash-Next's own sizes.
_STREAMS, _MIX_RANK = 4, 320
_INDEXER_HEADS, _INDEXER_DIM = 4, 128
_NGRAM_LAYER, _NGRAM_LENGTH = 1, 3


@dataclass(frozen=True)
class Model:
    """The defaults are G's."""

    architecture: str = "qwen35moe"
    layers: int = 40
    hidden: int = 2048
    expert_width: int = 512
    experts: int = 256
    top_k: int = 8
    vocabulary: int = 248320
    heads: int = 16  # of 256 channels, beside 2 KV heads. DeltaNet has twice as many value heads, of 128
    key_heads: int = 16  # DeltaNet's, of 128 channels
    expert_type: TensorType = Type.Q4_K
    output_type: TensorType = Type.Q6_K
    ngram_heads: int = 16  # the table's rows that a token reads; together they are as wide as the hidden state
    ngram_bytes: int = 2 << 30

    @property
    def is_flash_next(self) -> bool:
        return self.architecture == "qwen4exp"

    def tiny(self) -> "Model":
        sizes = replace(self, hidden=256, expert_width=256, experts=32, vocabulary=16384, heads=2, key_heads=2)
        return replace(sizes, ngram_heads=4, ngram_bytes=1 << 20)


WORKLOADS = {
    "G": Model(),
    "F": Model(
        "qwen4exp",
        layers=48,
        hidden=2560,
        expert_width=640,
        experts=512,
        top_k=10,
        heads=24,
        expert_type=NewerType.Q2_0,
        output_type=Type.Q8_0,
    ),
}


class _File:
    """Collects a file's tensors in memory, and then writes them. If `header_only`, no noise is drawn or written."""

    def __init__(self, path: Path, architecture: str, header_only: bool) -> None:
        self.writer, self.rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
        self._path, self._header_only = path, header_only
        self._tensors: list[np.ndarray] = []

    def add(self, name: str, data: np.ndarray, kind: TensorType) -> None:
        """Adds a tensor from its bytes. Its shape is given in weights, since `gguf` does not know every type."""
        block_weights, block_bytes = BLOCK_SIZES[kind]
        shape = *data.shape[:-1], data.shape[-1] * data.itemsize // block_bytes * block_weights
        self.writer.add_tensor_info(name, shape, np.dtype(np.float32), data.nbytes, kind)  # type: ignore[arg-type]
        self._tensors.append(data)

    def add_floats(self, name: str, values: np.ndarray) -> None:
        self.add(name, values.astype(np.float32), Type.F32)

    def add_matrix(self, module: str, rows: int, cols: int, scale: float, kind: TensorType = Type.Q8_0) -> None:
        self.add(f"{module}.weight", self.random_blocks((rows, cols), kind, scale), kind)

    def add_sizes(self, sizes: dict[str, int]) -> None:
        for key, value in sizes.items():
            self.writer.add_uint32(f"{self.writer.arch}.{key}", value)

    def add_list(self, key: str, values: list[int], kind: gguf.GGUFValueType = gguf.GGUFValueType.INT32) -> None:
        self.writer.add_key_value(f"{self.writer.arch}.{key}", values, gguf.GGUFValueType.ARRAY, kind)

    def random_blocks(self, shape: tuple[int, ...], kind: TensorType, scale: float) -> np.ndarray:
        """Returns the bytes of a quantised tensor whose codes are random and whose blocks all have this scale."""
        block_weights, block_bytes = BLOCK_SIZES[kind]
        if self._header_only:
            return np.broadcast_to(np.uint8(0), (*shape[:-1], shape[-1] // block_weights * block_bytes))
        nbytes = math.prod(shape) // block_weights * block_bytes
        blocks = self.rng.bit_generator.random_raw(-(-nbytes // 8)).view(np.uint8)[:nbytes].reshape(-1, block_bytes)
        halves = blocks.view(np.float16)
        halves[:, -1 if kind == Type.Q6_K else 0] = scale
        if kind == Type.Q4_K:
            halves[:, 1] = 7.5 * scale  # this offset centres the 4-bit codes on zero
        return blocks.reshape(*shape[:-1], -1)

    def random_embedding(self, rows: int, cols: int) -> np.ndarray:
        if self._header_only:
            return self.random_blocks((rows, cols), Type.Q8_0, 0)
        blocks = self.rng.integers(-127, 128, (rows, cols // 32, 34), dtype=np.int8)
        blocks.view(np.float16)[..., 0] = 1 / 73
        blocks[:, 0, 2] = 73  # the first channel is always 1, so a router's first column acts as its bias
        return blocks.reshape(rows, -1)

    def write(self) -> None:
        writer = self.writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for data in () if self._header_only else self._tensors:
            writer.write_tensor_data(data)
        writer.close()
        if self._header_only:
            sizes = self._path.stat().st_size, *(data.nbytes for data in self._tensors)
            os.truncate(self._path, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


def write_gguf(path: Path, model: Model, header_only: bool = False) -> None:
    file = _File(path, model.architecture, header_only)
    hidden, width, experts = model.hidden, model.expert_width, model.experts
    _add_metadata(file, model)
    add_tokenizer(file.writer, model.vocabulary)
    file.add("token_embd.weight", file.random_embedding(model.vocabulary, hidden), Type.Q8_0)
    output_scale = 2e-5 if model.output_type == Type.Q6_K else _READS
    file.add_matrix("output", model.vocabulary, hidden, output_scale, model.output_type)
    if model.is_flash_next:
        _add_flash_next_parts(file, model)
    else:
        file.add_floats("output_norm.weight", np.ones(hidden))

    # Every layer repeats these bytes. That changes no engine's work, and saves drawing and holding 18 GB of noise.
    reads, adds = _EXPERT_SCALES[model.expert_type]
    expert_tensors = {
        "gate": file.random_blocks((experts, width, hidden), model.expert_type, reads),
        "up": file.random_blocks((experts, width, hidden), model.expert_type, reads),
        "down": file.random_blocks((experts, hidden, width), model.expert_type, adds),
    }
    for layer in range(model.layers):
        _add_dense_tensors(file, model, layer)
        for name, blocks in expert_tensors.items():
            file.add(f"blk.{layer}.ffn_{name}_exps.weight", blocks, model.expert_type)
    file.write()


def _has_attention(layer: int) -> bool:
    return (layer + 1) % _ATTENTION_INTERVAL == 0


def _add_metadata(file: _File, model: Model) -> None:
    file.add_sizes(
        {
            "block_count": model.layers,
            "context_length": 262144,
            "embedding_length": model.hidden,
            "attention.head_count": model.heads,
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "expert_count": model.experts,
            "expert_used_count": model.top_k,
            "expert_feed_forward_length": model.expert_width,
            "expert_shared_feed_forward_length": model.expert_width,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": model.key_heads,
            "ssm.time_step_rank": 2 * model.heads,
            "ssm.inner_size": 256 * model.heads,
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.dimension_count": 64,
        }
    )
    file.writer.add_rope_dimension_sections([11, 11, 10, 0])
    file.writer.add_rope_freq_base(1e7)
    file.writer.add_layer_norm_rms_eps(1e-6)


def _add_dense_tensors(file: _File, model: Model, layer: int) -> None:
    """Adds one layer's attention or DeltaNet, its router and its shared expert."""
    rng, hidden, inner, value_heads = file.rng, model.hidden, 256 * model.heads, 2 * model.heads
    router = rng.normal(0, hidden**-0.5, (model.experts, hidden))
    router[:, 0] = rng.normal(0, _SKEW, model.experts)
    floats = {"ffn_gate_inp.weight": router, "ffn_gate_inp_shexp.weight": rng.normal(0, 0.02, hidden)}
    norms = {} if model.is_flash_next else {"attn_norm": hidden, "post_attention_norm": hidden}
    # The matrices that read the hidden state are listed with their rows, and those that add to it with their columns.
    readers = {"ffn_gate_shexp": model.expert_width, "ffn_up_shexp": model.expert_width}
    adders = {"ffn_down_shexp": model.expert_width}
    if _has_attention(layer):
        readers |= {"attn_q": 2 * inner, "attn_k": 512, "attn_v": 512}
        adders |= {"attn_output": inner}
        norms |= {"attn_q_norm": 256, "attn_k_norm": 256}
    else:
        channels = inner + 256 * model.key_heads
        readers |= {"attn_qkv": channels, "attn_gate": inner, "ssm_alpha": value_heads, "ssm_beta": value_heads}
        adders |= {"ssm_out": inner}
        norms |= {"ssm_norm": 128}
        floats |= {"ssm_a": -np.ones(value_heads), "ssm_dt.bias": -np.ones(value_heads)}
        floats |= {"ssm_conv1d.weight": rng.normal(0, 0.5, (channels, 4))}
    floats |= {f"{name}.weight": np.ones(size) for name, size in norms.items()}
    for name, values in floats.items():
        file.add_floats(f"blk.{layer}.{name}", values)
    for name, rows in readers.items():
        file.add_matrix(f"blk.{layer}.{name}", rows, hidden, _READS)
    for name, cols in adders.items():
        file.add_matrix(f"blk.{layer}.{name}", hidden, cols, _ADDS)


def _add_flash_next_parts(file: _File, model: Model) -> None:
    """Adds what Flash-Next has beyond Qwen3.6: the mixers of its residual streams, its indexers and its n-grams."""
    file.add_sizes({"hyper_connection.count": _STREAMS, "hyper_connection.low_rank": _MIX_RANK})
    indexer = {"head_count": _INDEXER_HEADS, "key_length": _INDEXER_DIM, "top_k": 2048}
    file.add_sizes({f"attention.indexer.{key}": size for key, size in indexer.items()})
    file.add_list("attention.compress_ratios", [4 * _has_attention(layer) for layer in range(model.layers)])
    width = _STREAMS * model.hidden
    for mixer in ("output_hc", *(f"blk.{n}.hc_{block}" for n in range(model.layers) for block in ("attn", "ffn"))):
        file.add_floats(f"{mixer}_norm.weight", np.full(width, 2))  # the gates are near a half, so the mix is near 1
        file.add_matrix(f"{mixer}_down", _MIX_RANK, width, _READS / 2)
        file.add_matrix(f"{mixer}_up", width, _MIX_RANK, _READS / 4)
        if mixer != "output_hc":
            file.add_matrix(f"{mixer}_inject", _STREAMS, width, _READS / 2)
    for layer in filter(_has_attention, range(model.layers)):
        for side, rows in (("q", _INDEXER_HEADS * _INDEXER_DIM), ("k", _INDEXER_DIM)):
            weights = gguf.quantize(file.rng.normal(0, 0.02, (rows, model.hidden)).astype(np.float32), Type.BF16)
            file.add(f"blk.{layer}.indexer.{side}_proj.weight", weights, Type.BF16)
            file.add_floats(f"blk.{layer}.indexer.{side}_norm.weight", np.ones(_INDEXER_DIM))
    _add_ngrams(file, model)


def _add_ngrams(file: _File, model: Model) -> None:
    heads, hidden, width, prefix = model.ngram_heads, model.hidden, _STREAMS * model.hidden, f"blk.{_NGRAM_LAYER}.ple"
    cols, (block_weights, block_bytes) = hidden // heads, BLOCK_SIZES[Type.IQ4_NL]
    head_rows = model.ngram_bytes // (hidden // block_weights * block_bytes)
    sizes = [(head_rows - 1 | 1) - 2 * head for head in range(heads)]  # all differ, so each head hashes its own way
    file.add_sizes(
        {
            "embedding_length_per_layer_input": cols,
            "ple.ngram_size": _NGRAM_LENGTH,
            "ple.heads_per_ngram": heads // (_NGRAM_LENGTH - 1),
            "ple.conv_kernel": 4,
            "ple.eos_token_id": model.vocabulary - 1,
        }
    )
    file.add_list("ple.layers", [_NGRAM_LAYER])
    multipliers = (file.rng.integers(1 << 43, 1 << 44, _NGRAM_LENGTH) | 1).tolist()
    lists = {"layer_multipliers": multipliers, "head_vocab_sizes": sizes, "head_offsets": [0, *accumulate(sizes[:-1])]}
    for key, values in lists.items():
        file.add_list(f"ple.{key}", values, gguf.GGUFValueType.UINT64)
    file.add_matrix("per_layer_token_embd", sum(sizes), cols, 1 / 64, Type.IQ4_NL)
    file.add_matrix(f"{prefix}_key", width, hidden, _READS)
    file.add_matrix(f"{prefix}_value", hidden, hidden, _ADDS)
    for name in ("key", "query", "conv"):
        file.add_floats(f"{prefix}_norm_{name}.weight", np.ones(width))
    file.add_floats(f"{prefix}_conv1d.weight", file.rng.normal(0, 0.005, (width, 4)))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the .gguf file to write; G takes 21 GB, and F 42")
    parser.add_argument("--workload", type=str.upper, choices=WORKLOADS, default="G")
    parser.add_argument("--layers", type=int, help="a multiple of 4; unset, all of them")
    parser.add_argument("--tiny", action="store_true", help="small shapes and vocabulary, to try a benchmark out")
    parser.add_argument(
        "--header-only", action="store_true", help="leave a hole for the weights, which is enough for `stoker plan`"
    )
    args = parser.parse_args(argv)
    model = WORKLOADS[args.workload].tiny() if args.tiny else WORKLOADS[args.workload]
    model = model if args.layers is None else replace(model, layers=args.layers)
    if model.layers < 1 or model.layers % _ATTENTION_INTERVAL:
        parser.error(f"--layers must be a multiple of {_ATTENTION_INTERVAL}")
    write_gguf(args.output, model, args.header_only)

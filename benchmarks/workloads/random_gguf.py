"""Writes workload G: Qwen3.6-35B-A3B at its real shape, with random weights, as a GGUF file that any engine can load.

Experts are Q4_K, the output matrix is Q6_K and the rest is Q8_0, as in the usual downloads. The embedding outweighs
what the layers add, so a token's routes follow from its id, and every engine sees the same skew. That skew is fitted,
not measured: the busiest 22% of the experts take about 80% of the routes. It also makes the next layer's routes fully
predictable, so run this model with --no-moe-prefetch.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.workloads.vocabulary import add_tokenizer

_SKEW = 0.85  # the standard deviation of the routers' biases
_ATTENTION_INTERVAL = 4  # every fourth layer has attention, and the others have DeltaNet


@dataclass(frozen=True)
class Sizes:
    hidden: int = 2048
    expert_width: int = 512
    experts: int = 256
    vocabulary: int = 248320
    heads: int = 16  # of 256 channels, beside 2 KV heads. DeltaNet has as many key heads of 128, and twice the values


TINY = Sizes(hidden=256, expert_width=256, experts=32, vocabulary=16384, heads=2)


def write_gguf(path: Path, sizes: Sizes, layers: int) -> None:
    writer, rng = gguf.GGUFWriter(path, "qwen35moe"), np.random.default_rng(0)
    hidden, width, experts = sizes.hidden, sizes.expert_width, sizes.experts
    _add_metadata(writer, sizes, layers)
    add_tokenizer(writer, sizes.vocabulary)

    embedding = rng.integers(-127, 128, (sizes.vocabulary, hidden // 32, 34), dtype=np.int8)
    embedding.view(np.float16)[..., 0] = 1 / 73
    embedding[:, 0, 2] = 73  # the first channel is always 1, so a router's first column acts as its bias
    writer.add_tensor("token_embd.weight", embedding.view(np.uint8).reshape(sizes.vocabulary, -1), raw_dtype=Type.Q8_0)
    output = _random_blocks(rng, (sizes.vocabulary, hidden), Type.Q6_K, 2e-5)
    writer.add_tensor("output.weight", output, raw_dtype=Type.Q6_K)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))

    # Every layer repeats these bytes. That changes no engine's work, and saves drawing and holding 18 GB of noise.
    expert_tensors = {
        "gate": _random_blocks(rng, (experts, width, hidden), Type.Q4_K, 8e-5),
        "up": _random_blocks(rng, (experts, width, hidden), Type.Q4_K, 8e-5),
        "down": _random_blocks(rng, (experts, hidden, width), Type.Q4_K, 4e-6),
    }
    for layer in range(layers):
        _add_dense_tensors(writer, rng, sizes, layer)
        for name, blocks in expert_tensors.items():
            writer.add_tensor(f"blk.{layer}.ffn_{name}_exps.weight", blocks, raw_dtype=Type.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_metadata(writer: gguf.GGUFWriter, sizes: Sizes, layers: int) -> None:
    integers = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": sizes.hidden,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "expert_count": sizes.experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": sizes.expert_width,
        "expert_shared_feed_forward_length": sizes.expert_width,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": sizes.heads,
        "ssm.time_step_rank": 2 * sizes.heads,
        "ssm.inner_size": 256 * sizes.heads,
        "full_attention_interval": _ATTENTION_INTERVAL,
        "rope.dimension_count": 64,
    }
    for key, value in integers.items():
        writer.add_uint32(f"qwen35moe.{key}", value)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)


def _add_dense_tensors(writer: gguf.GGUFWriter, rng: np.random.Generator, sizes: Sizes, layer: int) -> None:
    """Adds all of one layer but its routed experts."""
    hidden, inner, value_heads = sizes.hidden, 256 * sizes.heads, 2 * sizes.heads
    router = rng.normal(0, hidden**-0.5, (sizes.experts, hidden))
    router[:, 0] = rng.normal(0, _SKEW, sizes.experts)
    floats = {"ffn_gate_inp.weight": router, "ffn_gate_inp_shexp.weight": rng.normal(0, 0.02, hidden)}
    norms = {"attn_norm": hidden, "post_attention_norm": hidden}
    # The matrices that read the hidden state are listed with their rows, and those that add to it with their columns.
    readers = {"ffn_gate_shexp": sizes.expert_width, "ffn_up_shexp": sizes.expert_width}
    adders = {"ffn_down_shexp": sizes.expert_width}
    if (layer + 1) % _ATTENTION_INTERVAL == 0:
        readers |= {"attn_q": 2 * inner, "attn_k": 512, "attn_v": 512}
        adders |= {"attn_output": inner}
        norms |= {"attn_q_norm": 256, "attn_k_norm": 256}
    else:
        readers |= {"attn_qkv": 2 * inner, "attn_gate": inner, "ssm_alpha": value_heads, "ssm_beta": value_heads}
        adders |= {"ssm_out": inner}
        norms |= {"ssm_norm": 128}
        floats |= {"ssm_a": -np.ones(value_heads), "ssm_dt.bias": -np.ones(value_heads)}
        floats |= {"ssm_conv1d.weight": rng.normal(0, 0.5, (2 * inner, 4))}
    floats |= {f"{name}.weight": np.ones(size) for name, size in norms.items()}
    for name, values in floats.items():
        writer.add_tensor(f"blk.{layer}.{name}", values.astype(np.float32))
    matrices = {name: _random_blocks(rng, (rows, hidden), Type.Q8_0, 3e-4) for name, rows in readers.items()}
    matrices |= {name: _random_blocks(rng, (hidden, columns), Type.Q8_0, 2e-6) for name, columns in adders.items()}
    for name, blocks in matrices.items():
        writer.add_tensor(f"blk.{layer}.{name}.weight", blocks, raw_dtype=Type.Q8_0)


def _random_blocks(rng: np.random.Generator, shape: tuple[int, ...], kind: Type, scale: float) -> np.ndarray:
    """Returns the bytes of a quantised tensor whose codes are random and whose blocks all have this scale."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    nbytes = math.prod(shape) // block_weights * block_bytes
    blocks = rng.bit_generator.random_raw(-(-nbytes // 8)).view(np.uint8)[:nbytes].reshape(-1, block_bytes)
    halves = blocks.view(np.float16)
    halves[:, -1 if kind == Type.Q6_K else 0] = scale
    if kind == Type.Q4_K:
        halves[:, 1] = 7.5 * scale  # this offset centres the 4-bit codes on zero
    return blocks.reshape(*shape[:-1], -1)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the .gguf file to write; all 40 layers take 21 GB")
    parser.add_argument("--layers", type=int, default=40, help="a multiple of 4")
    parser.add_argument("--tiny", action="store_true", help="small shapes and vocabulary, to try a benchmark out")
    args = parser.parse_args(argv)
    if args.layers < 1 or args.layers % _ATTENTION_INTERVAL:
        parser.error(f"--layers must be a multiple of {_ATTENTION_INTERVAL}")
    write_gguf(args.output, TINY if args.tiny else Sizes(), args.layers)

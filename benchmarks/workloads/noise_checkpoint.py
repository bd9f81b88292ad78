"""Writes a checkpoint of any size whose tensors are noise. It can be loaded, but its outputs mean nothing."""

import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, TYPES_BY_NAME
from stoker.formats import FORMATS

HIDDEN, WIDTH, EXPERTS, VOCABULARY, HEADS, KV_HEADS, HEAD = 2048, 512, 256, 65536, 16, 2, 128
ATTENTION = {"q": (HEADS * HEAD, HIDDEN), "k": (KV_HEADS * HEAD, HIDDEN), "v": (KV_HEADS * HEAD, HIDDEN)}
PROJECTIONS = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}  # in the order that safetensors lays tensors out
SAFETENSORS = "nvfp4", "mxfp4", "bf16"
FORMAT_NAMES = [*SAFETENSORS, *(name for name in FORMATS if name.startswith(("q", "iq")))]  # the others are GGUF's
CHUNK_BYTES = 16 << 20

Shape = tuple[int, ...]


def write_checkpoint(folder: Path, fmt: str, gigabytes: float) -> Path:
    """Writes a Qwen3-MoE with as many layers as give about that many gigabytes of experts. Returns its weight file."""
    layers = max(1, round(gigabytes * 1e9 / (3 * EXPERTS * FORMATS[fmt].nbytes(WIDTH, HIDDEN))))
    path, size = (write_safetensors_header if fmt in SAFETENSORS else write_gguf_header)(folder, layers, fmt)
    fill_with_noise(path, size)
    return path


def safetensors_matrix(module: str, rows: int, cols: int, fmt: str) -> Iterator[tuple[str, str, Shape]]:
    if fmt == "bf16":
        yield f"{module}.weight", "BF16", (rows, cols)
        return
    yield f"{module}.weight", "U8", (rows, cols // 2)
    if fmt == "mxfp4":
        yield f"{module}.weight_scale", "U8", (rows, cols // 32)
    else:
        yield f"{module}.weight_scale", "F8_E4M3", (rows, cols // 16)
        yield from ((f"{module}.{name}", "F32", ()) for name in ("weight_scale_2", "input_scale"))


def safetensors_tensors(layers: int, fmt: str) -> Iterator[tuple[str, str, Shape]]:
    yield "model.norm.weight", "BF16", (HIDDEN,)
    yield "model.embed_tokens.weight", "BF16", (VOCABULARY, HIDDEN)
    yield from safetensors_matrix("lm_head", VOCABULARY, HIDDEN, fmt)
    for layer in (f"model.layers.{index}" for index in range(layers)):
        yield from ((f"{layer}.{name}_layernorm.weight", "BF16", (HIDDEN,)) for name in ("input", "post_attention"))
        yield from ((f"{layer}.self_attn.{name}_norm.weight", "BF16", (HEAD,)) for name in "qk")
        yield f"{layer}.mlp.gate.weight", "BF16", (EXPERTS, HIDDEN)
        for name, shape in (ATTENTION | {"o": (HIDDEN, HEADS * HEAD)}).items():
            yield f"{layer}.self_attn.{name}_proj.weight", "BF16", shape
        for expert in range(EXPERTS):
            for name, shape in PROJECTIONS.items():
                yield from safetensors_matrix(f"{layer}.mlp.experts.{expert}.{name}_proj", *shape, fmt)


def write_safetensors_header(folder: Path, layers: int, fmt: str) -> tuple[Path, int]:
    """Writes the config and the header. Returns the file, and the size that it will have with its tensors."""
    config = {"model_type": "qwen3_moe", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": layers}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD}
    (folder / "config.json").write_text(json.dumps(config | {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}))
    header, end, dtypes = {}, 0, list(ITEM_BYTES)
    for name, dtype, shape in sorted(safetensors_tensors(layers, fmt), key=lambda t: (dtypes.index(t[1]), t[0])):
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text, path = json.dumps(header).encode(), folder / "model.safetensors"
    return path, path.write_bytes(len(text).to_bytes(8, "little") + text) + end


def gguf_tensors(layers: int) -> Iterator[tuple[str, Shape]]:
    yield from (("token_embd", (VOCABULARY, HIDDEN)), ("output", (VOCABULARY, HIDDEN)), ("output_norm", (HIDDEN,)))
    for layer in (f"blk.{index}" for index in range(layers)):
        yield from ((f"{layer}.{name}_norm", (HIDDEN,)) for name in ("attn", "ffn"))
        yield from ((f"{layer}.attn_{name}_norm", (HEAD,)) for name in "qk")
        yield f"{layer}.ffn_gate_inp", (EXPERTS, HIDDEN)
        for name, shape in (ATTENTION | {"output": (HIDDEN, HEADS * HEAD)}).items():
            yield f"{layer}.attn_{name}", shape
        yield from ((f"{layer}.ffn_{name}_exps", (EXPERTS, *shape)) for name, shape in PROJECTIONS.items())


def write_gguf_header(folder: Path, layers: int, fmt: str) -> tuple[Path, int]:
    path, total = folder / "model.gguf", 0
    writer = gguf.GGUFWriter(path, "qwen3moe")
    sizes = {"block_count": layers, "context_length": 4096, "embedding_length": HIDDEN, "vocab_size": VOCABULARY}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": 8, "expert_feed_forward_length": WIDTH}
    for key, size in (sizes | {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}).items():
        writer.add_uint32(f"qwen3moe.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    for name, shape in gguf_tensors(layers):
        type_ = TYPES_BY_NAME["F32" if len(shape) == 1 or "gate_inp" in name else fmt.upper()]
        nbytes = math.prod(shape) // BLOCK_SIZES[type_][0] * BLOCK_SIZES[type_][1]
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), nbytes, type_)  # type: ignore[arg-type]
        total += nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total


def fill_with_noise(path: Path, size: int) -> None:
    noise = np.random.default_rng(0).integers(0, 127, CHUNK_BYTES, np.uint8).data  # no float of these bytes is a NaN

    def write(offset: int) -> None:
        os.pwrite(file.fileno(), noise[: size - offset], offset)
        os.posix_fadvise(file.fileno(), offset, CHUNK_BYTES, os.POSIX_FADV_DONTNEED)  # starts writing it to the disk

    with path.open("r+b", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(path.stat().st_size, size, CHUNK_BYTES)))

"""Loading from a cold cache, against a plain parallel read of the same file, and the peak of host memory.

    python benchmarks/loading.py FOLDER --format nvfp4 q4_k --gigabytes 6

The checkpoint is a Qwen3-MoE with Qwen3.6's experts, 256 to a layer and each 512 by 2048, and holds noise. It is
written to FOLDER, which should be on the disk to measure, and removed afterwards. A fresh process loads it as start-up
does, but compiles no kernel. If the plain read is no slower cold than cached, the file system kept the file in memory.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path

import gguf
import numpy as np
from transformers import AutoConfig

from stoker.experts.bank import ExpertBank
from stoker.formats import FORMATS
from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes, peak_host_bytes
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.describe import describe

HIDDEN, WIDTH, EXPERTS, VOCABULARY, HEADS, KV_HEADS, HEAD = 2048, 512, 256, 65536, 16, 2, 128
ATTENTION = {"q": (HEADS * HEAD, HIDDEN), "k": (KV_HEADS * HEAD, HIDDEN), "v": (KV_HEADS * HEAD, HIDDEN)}
PROJECTIONS = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}  # in the order that safetensors lays tensors out
SAFETENSORS = "nvfp4", "mxfp4", "bf16"
GGUF = [name for name in FORMATS if name.startswith(("q", "iq"))]
CHUNK_BYTES = 16 << 20

Shape = tuple[int, ...]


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


def start_safetensors(folder: Path, layers: int, fmt: str) -> tuple[Path, int]:
    """Writes all but the tensors' bytes, and returns the file and the size that it is to have."""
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


def start_gguf(folder: Path, layers: int, fmt: str) -> tuple[Path, int]:
    path, total = folder / "model.gguf", 0
    writer = gguf.GGUFWriter(path, "qwen3moe")
    sizes = {"block_count": layers, "context_length": 4096, "embedding_length": HIDDEN, "vocab_size": VOCABULARY}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": 8, "expert_feed_forward_length": WIDTH}
    for key, size in (sizes | {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}).items():
        writer.add_uint32(f"qwen3moe.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, shape in gguf_tensors(layers):
        type_ = gguf.GGMLQuantizationType["F32" if len(shape) == 1 or "gate_inp" in name else fmt.upper()]
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, type_))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), nbytes, type_)
        total += nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total


def fill(path: Path, size: int) -> None:
    noise = np.random.default_rng(0).integers(0, 127, CHUNK_BYTES, np.uint8).data  # no float of these bytes is a NaN

    def write(offset: int) -> None:
        os.pwrite(file.fileno(), noise[: size - offset], offset)
        os.posix_fadvise(file.fileno(), offset, CHUNK_BYTES, os.POSIX_FADV_DONTNEED)  # starts it on its way to disk

    with path.open("r+b", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(path.stat().st_size, size, CHUNK_BYTES)))


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_seconds(path: Path, readers: int) -> float:
    share = -(-path.stat().st_size // readers)

    def read(first: int) -> None:
        buffer = np.empty(CHUNK_BYTES, np.uint8).data
        with path.open("rb", buffering=0) as file:
            for done in range(0, share, CHUNK_BYTES):
                os.preadv(file.fileno(), [buffer[: share - done]], first + done)

    start = time.perf_counter()
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, range(0, readers * share, share)))
    return time.perf_counter() - start


def wake(kind: str) -> None:
    """Imports, and the driver's context, are not timed."""
    Device(kind).synchronize()
    AutoConfig.for_model("qwen3_moe")


def load(model: Path, kind: str) -> tuple[list[float], int, int]:
    """Seconds on headers, on allocating and on reading; the weights' bytes in host memory; the process's peak."""
    device, times = Device(kind), [time.perf_counter()]
    weights = describe(str(model), Options(), device).weights
    layers = weights.expert_layers
    times.append(time.perf_counter())
    weights.allocate_dense()
    bank = ExpertBank([layer.layout for layer in layers], EXPERTS, host_bytes(weights.expert_bytes, device))
    times.append(time.perf_counter())
    weights.load_dense(lambda nbytes: None)
    bank.load(layers, weights.source, lambda nbytes: None)
    held = weights.expert_bytes + (0 if device.is_gpu else weights.dense_bytes)
    return np.diff([*times, time.perf_counter()]).tolist(), held, peak_host_bytes()


def measure(folder: Path, fmt: str, loader: Executor, waking: list[Future], arguments: argparse.Namespace) -> None:
    layers = max(1, round(arguments.gigabytes * 1e9 / (3 * EXPERTS * FORMATS[fmt].nbytes(WIDTH, HIDDEN))))
    path, size = (start_safetensors if fmt in SAFETENSORS else start_gguf)(folder, layers, fmt)
    fill(path, size)
    drop_from_cache(path)
    wait(waking)
    cold, cached = (plain_read_seconds(path, arguments.readers) for _ in range(2))
    drop_from_cache(path)
    model, gigabytes = folder if fmt in SAFETENSORS else path, size / 1e9
    (headers, allocating, reading), held, peak = loader.submit(load, model, arguments.device).result()
    print(
        f"{fmt}, {gigabytes:.1f} GB. Plain read: {gigabytes / cold:.2f} GB/s cold, {gigabytes / cached:.2f} cached.\n"
        f"  Load: {gigabytes / (allocating + reading):.2f} GB/s, {cold / (allocating + reading):.0%} of the cold read. "
        f"It took {allocating:.2f} s to allocate and {reading:.2f} s to read, after {headers:.2f} s on headers.\n"
        f"  Peak host memory: {gib(peak)}, for {gib(held)} of weights there. "
        f"With 10% and 2 GiB more, they are {gib(held + held // 10 + 2**31)}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", nargs="+", choices=[*SAFETENSORS, *GGUF], default=["nvfp4", "q4_k"])
    parser.add_argument("--gigabytes", type=float, default=6, help="of experts")
    parser.add_argument("--readers", type=int, default=8, help="of the plain read")
    parser.add_argument("--device", default="cpu", help="with a GPU, dense weights go there and the bank is pinned")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    loaders = [ProcessPoolExecutor(1, get_context("spawn")) for _ in arguments.format]
    waking = [loader.submit(wake, arguments.device) for loader in loaders]  # while the first file is written
    for fmt, loader in zip(arguments.format, loaders, strict=True):
        with loader, tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            measure(Path(folder), fmt, loader, waking, arguments)


if __name__ == "__main__":
    main()

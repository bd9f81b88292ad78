"""Resolves the options once, before any matrix is read, into what goes where."""

from dataclasses import dataclass

from stoker.checkpoint.weights import Weights
from stoker.engine.options import Options
from stoker.engine.runner import SCORED_ROWS
from stoker.errors import StokerError
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.kernels.ops import PAGE_TOKENS
from stoker.kernels.placement import MAX_EXPERTS, MAX_SLOTS
from stoker.layers.decoder import Decoder
from stoker.state.pool import page_bytes, pages_for

DEFAULT_NUM_TOKENS = 32768
_DEFAULT_KV_SHARE = 1 / 3  # of the GPU memory that the dense weights leave, at most
_DEFAULT_CPU_CACHE_RATE = 0.25  # where the CPU stands in for a GPU, it has no spare memory to fill
_DRIVER_BYTES = 256 << 20  # compiled kernels and graphs
_CONTEXT_BYTES = 600 << 20  # the driver's own, which --gpu-memory counts and "free" does not
_LOGIT_COPIES = 8  # that sampling or scoring holds at once


@dataclass(frozen=True)
class Plan:
    backend: str
    expert_slots: int
    slot_bytes: int
    num_tokens: int
    max_model_len: int
    max_step_tokens: int
    graph_sizes: tuple[int, ...]
    cpu_threads: int
    arena_bytes: int
    weight_bytes: int

    @property
    def has_cache(self) -> bool:
        return self.backend in ("offload", "hybrid")


def make_plan(options: Options, device: Device, model: Decoder, weights: Weights) -> Plan:
    step_tokens = options.max_step_tokens or (4096 if device.is_gpu and options.moe_backend != "cpu" else 1024)
    logit_bytes = 4 * model.vocab_size * max(SCORED_ROWS, _LOGIT_COPIES * options.max_running_requests)
    working_bytes = step_tokens * model.activation_bytes + 2 * logit_bytes
    spare = _budget(options, device) - weights.dense_bytes - working_bytes

    page = page_bytes(model.state_specs())
    affordable = int(spare * _DEFAULT_KV_SHARE) // page * PAGE_TOKENS
    num_tokens, max_model_len = _context(
        options, model.max_positions, affordable if device.is_gpu else DEFAULT_NUM_TOKENS
    )
    kv_bytes = pages_for(num_tokens) * page

    slot_bytes = max(layer.layout.record_bytes for layer in weights.expert_layers)
    backend, slots = _experts(options, device, weights, (spare - kv_bytes) // slot_bytes)
    expert_bytes = weights.expert_bytes if backend == "resident" else slots * slot_bytes
    if device.is_gpu and kv_bytes + expert_bytes > spare:
        raise StokerError(
            f"The GPU has {_gib(_budget(options, device))} to use, but dense weights need {_gib(weights.dense_bytes)}, "
            f"working memory {_gib(working_bytes)}, {num_tokens} tokens {_gib(kv_bytes)} and {slots} experts "
            f"{_gib(expert_bytes)}. Lower --num-tokens, --max-step-tokens or the cache size, or use --moe-backend cpu."
        )
    return Plan(
        backend=backend,
        expert_slots=slots,
        slot_bytes=slot_bytes,
        num_tokens=num_tokens,
        max_model_len=max_model_len,
        max_step_tokens=min(step_tokens, num_tokens),
        graph_sizes=_graph_sizes(options, device),
        cpu_threads=options.moe_cpu_threads or default_threads(beside_gpu=device.is_gpu),
        arena_bytes=kv_bytes + expert_bytes,
        weight_bytes=weights.dense_bytes + weights.expert_bytes,
    )


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


def _budget(options: Options, device: Device) -> int:
    free = device.free_bytes()
    if options.gpu_memory is None:
        return int(free * options.memory_ratio) - _DRIVER_BYTES
    return min(free, int(options.gpu_memory) - _CONTEXT_BYTES) - _DRIVER_BYTES


def _context(options: Options, max_positions: int, affordable: int) -> tuple[int, int]:
    """The KV pool and the longest sequence. One sequence always fits the pool, so the oldest can always finish."""
    if (options.max_model_len or 0) > max_positions:
        raise StokerError(
            f"--max-model-len is {options.max_model_len}, but this model reads at most {max_positions} tokens."
        )
    if options.num_tokens and (options.max_model_len or 0) > options.num_tokens:
        raise StokerError(f"--max-model-len {options.max_model_len} does not fit in --num-tokens {options.num_tokens}.")
    useful = options.max_running_requests * (options.max_model_len or max_positions)
    default = max(options.max_model_len or PAGE_TOKENS, min(DEFAULT_NUM_TOKENS, useful, affordable))
    num_tokens = options.num_tokens or default
    return num_tokens, options.max_model_len or min(max_positions, num_tokens)


def _experts(options: Options, device: Device, weights: Weights, affordable: int) -> tuple[str, int]:
    """The backend, and how many experts the device holds."""
    layers = weights.expert_layers
    total, top_k = sum(len(layer.experts) for layer in layers), max(layer.top_k for layer in layers)
    asked = options.moe_cache_size if options.moe_cache_rate is None else round(options.moe_cache_rate * total)
    backend = options.moe_backend
    if backend == "auto":
        if device.is_gpu:
            backend = "resident" if asked is None and affordable >= total else "hybrid"
        elif options.moe_hybrid_max_fetch is not None:
            backend = "hybrid"
        else:
            backend = "cpu" if asked is None else "offload"
    if backend in ("resident", "cpu"):
        return backend, total if backend == "resident" else 0
    if asked is None:
        asked = max(top_k, affordable if device.is_gpu else round(_DEFAULT_CPU_CACHE_RATE * total))
    if asked < top_k:
        raise StokerError(
            f"A cache of {asked} slots cannot hold the {top_k} experts that one token uses in a layer. "
            f"Raise --moe-cache-size to {top_k} or more, or use --moe-backend cpu."
        )
    if len(layers[0].experts) > MAX_EXPERTS:
        raise StokerError(f"The cache takes up to {MAX_EXPERTS} experts per layer. Use --moe-backend resident or cpu.")
    return backend, min(asked, total, MAX_SLOTS)


def _graph_sizes(options: Options, device: Device) -> tuple[int, ...]:
    """The largest first, so that the others fit in its memory. Padding is free on a GPU, and real work on the CPU."""
    largest = options.max_running_requests if device.has_graphs else 0
    largest = min(largest, 64 if options.cuda_graph_max_bs is None else options.cuda_graph_max_bs)
    return tuple(n for n in range(largest, 0, -1) if not device.is_gpu or n in (1, 2, 4, largest) or n % 8 == 0)

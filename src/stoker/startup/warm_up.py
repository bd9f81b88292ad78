"""Steps that compute nothing, but reach every kernel and take as much memory as any request can."""

import shlex
from collections.abc import Set

import torch

from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.weights import Weights
from stoker.engine.request import Request
from stoker.engine.runner import Runner
from stoker.engine.stepper import Stepper
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Workspace
from stoker.kernels.table_lookup import use_tables
from stoker.kernels.tables import MAX_GEMV_TOKENS
from stoker.options import Options
from stoker.planning.plan import Plan
from stoker.planning.sizes import SCORED_ROWS
from stoker.sampling import Sampling
from stoker.state.layout import pages_for

_STAGED_HALF_BYTES = 512 << 10
_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(temperature=1, top_k=20, min_p=0.01, presence_penalty=1, logprobs=5),
    Sampling(temperature=1, top_p=0.9),
)


def load_tables(kernels: Kernels, weights: Weights, name: str, options: Options) -> set[int]:
    """Returns the sizes of step that warm-up must add: theirs, and the first that takes the GEMM by default."""
    command = ["stoker", "tune", name]
    command += ["--device", options.device] if options.device != "auto" else []
    command += ["--format", options.random_format] if options.random_format else []
    command += ["--tp-size", str(options.tp_size)] if options.tp_size > 1 else []
    shapes = (layer.shape for layer in weights.expert_layers)
    return use_tables(kernels, shapes, shlex.join(command)) | {MAX_GEMV_TOKENS + 1}


def run_every_shape(stepper: Stepper, plan: Plan, edges: Set[int] = frozenset()) -> None:
    stepper.reserve(plan.max_step_tokens)
    for tokens in _sizes_up_to(plan.max_step_tokens, edges):
        stepper.run_idle([tokens])
    for sequences in _sizes_up_to(plan.max_running_requests, edges)[:-1]:
        stepper.run_idle([1] * sequences)
    for rows in _sizes_up_to(max(plan.max_running_requests, SCORED_ROWS)):
        stepper.idle_logits(rows)


def check_kernels(kernels: Kernels, stepper: Stepper, plan: Plan, edges: Set[int], saves_context: bool) -> None:
    """Call it once the weights are loaded and the kernels compiled. It overwrites the KV pool and the cache's slots."""
    memory = stepper.room.arena.memory
    pool = memory[: pages_for(plan.num_tokens) * stepper.pool.state_layout.page_bytes]

    def rehearsal() -> None:
        run_every_shape(stepper, plan, edges)
        if saves_context:  # no step launches these
            half = min(len(pool) // 2, _STAGED_HALF_BYTES)
            extents = stepper.device.staged(torch.tensor([[0, half, half], [half, 0, half]]))
            staging = stepper.device.staged(torch.zeros(2 * half, dtype=torch.uint8))
            kernels.gather(memory, extents, staging)
            kernels.scatter(memory, extents, staging)

    kernels.check(rehearsal, Workspace(pool, plan.has_cache))


def run_every_sampler(runner: Runner, plan: Plan, tokenizer: Tokenizer) -> None:
    for rows in {plan.max_running_requests, 1}:
        for sampling in _SAMPLINGS:
            runner.sample_idle([Request([0], sampling, plan.max_model_len, tokenizer)] * rows)


def _sizes_up_to(largest: int, edges: Set[int] = frozenset()) -> list[int]:
    """Launchers choose by the next power of two of a size, or of a multiple of it, or by a table's `edges`."""
    sizes = {largest, *edges, *(1 << power for power in range(largest.bit_length()))}
    return sorted((size for size in sizes if size <= largest), reverse=True)

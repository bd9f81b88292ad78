"""Dummy steps that compute nothing, but reach every kernel and take as much memory as any request can."""

import shlex
from collections.abc import Set
from dataclasses import dataclass

import torch

from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.weights import Weights
from stoker.engine.model_runner import GraphKey, ModelRunner
from stoker.engine.request import Request
from stoker.engine.sampler import Draft, Sampler
from stoker.engine.step import Mode
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Workspace
from stoker.kernels.table_lookup import use_tables
from stoker.kernels.tables import MAX_GEMV_TOKENS
from stoker.options import Options
from stoker.parallel.rendezvous import RankGroup
from stoker.planning.plan import Plan
from stoker.planning.sizes import SCORED_ROWS
from stoker.planning.speculation import Speculation
from stoker.sampling import Sampling
from stoker.state.layout import pages_for

_STAGED_HALF_BYTES = 512 << 10
_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(temperature=1, top_k=20, min_p=0.01, presence_penalty=1, logprobs=5),
    Sampling(temperature=1, top_p=0.9),
)


def load_tables(kernels: Kernels, weights: Weights, name: str, options: Options, plan: Plan) -> set[int]:
    """Gives the kernels their tuned tiles. Returns the step sizes at which the choice of kernel or tile changes."""
    command = ["stoker", "tune", name]
    command += ["--device", options.device] if options.device != "auto" else []
    command += ["--format", options.random_format] if options.random_format else []
    command += ["--tp-size", str(options.tp_size)] if options.tp_size > 1 else []
    shapes = (layer.shape for layer in weights.without_mtp.expert_layers)
    is_invariant = plan.backend != "hybrid"  # whose results depend on the split anyway
    return use_tables(kernels, shapes, shlex.join(command), is_invariant) | {MAX_GEMV_TOKENS + 1}


@dataclass(frozen=True)
class WarmUp:
    plan: Plan
    runner: ModelRunner
    clocked_runner: ModelRunner | None  # see `MeasuredRunner`
    tuned_sizes: Set[int]  # from `load_tables`
    speculation: Speculation | None = None

    def run_every_shape(self) -> None:
        self.runner.reserve_activations()
        for tokens in _sizes_up_to(self.plan.max_step_tokens, self.tuned_sizes)[:-1]:
            self.runner.dummy_forward(Mode.PREFILL, [tokens])
        for sequences in _sizes_up_to(self.plan.max_running_requests, self.tuned_sizes):
            for runner in self._decode_runners:
                runner.dummy_forward(Mode.DECODE, [1] * sequences)
        for key in self._keys_with_drafts:
            for runner in self._decode_runners:
                runner.dummy_forward(key.mode, key.query_lens, has_drafts=True)
        for sequences in self._mtp_batch_sizes:
            self.runner.dummy_mtp(sequences)
        for rows in _sizes_up_to(max(self.plan.max_running_requests, SCORED_ROWS)):
            self.runner.dummy_logits(rows)

    def check_kernels(self, saves_context: bool) -> None:
        """Call it once the weights are loaded and the kernels compiled. It overwrites the KV pool and expert slots."""
        device, kernels, memory = self.runner.device, self.runner.ranks.kernels, self.runner.resizer.arena.memory
        pool = memory[: pages_for(self.plan.num_tokens) * self.runner.pool.state_layout.page_bytes]

        def rehearsal() -> None:
            self.run_every_shape()
            if saves_context:  # no step launches these two kernels
                half = min(len(pool) // 2, _STAGED_HALF_BYTES)
                extents = device.staged(torch.tensor([[0, half, half], [half, 0, half]]))
                staging = device.staged(torch.zeros(2 * half, dtype=torch.uint8))
                kernels.gather(memory, extents, staging)
                kernels.scatter(memory, extents, staging)

        kernels.check(rehearsal, Workspace(pool, self.plan.has_cache))

    def run_every_sampler(self, sampler: Sampler, tokenizer: Tokenizer) -> None:
        for rows in {self.plan.max_running_requests, 1}:
            for sampling in _SAMPLINGS:
                request = Request([0], sampling, self.plan.max_model_len, tokenizer)
                sampler.sample([request] * rows, self.runner.dummy_logits(rows))  # in state row -1, the last
        if self.speculation:  # the ops that compare drafts with what was sampled
            request = Request([0], _SAMPLINGS[1], self.plan.max_model_len, tokenizer)
            logits = self.runner.dummy_logits(2)
            sampler.sample([request], logits[:1], {request: Draft([0], logits[1:])})

    def capture_graphs(self, group: RankGroup) -> None:
        """A graph pads its batch, and so changes the sizes of the collectives. So all ranks have it, or none."""
        backend = self.runner.backend
        for tokens in self.plan.prompt_graph_sizes if all(group.gather(backend.has_prompt_graphs)) else ():
            self.runner.capture(GraphKey(Mode.PREFILL, 1, tokens))
        sizes = self.plan.graph_sizes if all(group.gather(backend.has_graphs)) else ()
        keys = [GraphKey(Mode.DECODE, sequences, 1) for sequences in sizes]
        keys += [key for key in self._keys_with_drafts if key.num_sequences // 2 < max(sizes, default=0)]
        for key in keys:
            for runner in self._decode_runners:
                runner.capture(key)

    def prepare_mtp(self) -> None:
        """Call it after `capture_graphs`. The head gets a graph wherever the model has one."""
        for sequences in self._mtp_batch_sizes:
            self.runner.prepare_mtp(sequences, capture=GraphKey(Mode.DECODE, sequences, 2, True) in self.runner.graphs)

    @property
    def _keys_with_drafts(self) -> list[GraphKey]:
        shapes = self.speculation.query_lens.items() if self.speculation else ()
        return [GraphKey(Mode.DECODE, size, query_len, True) for size, lens in shapes for query_len in lens[::-1]]

    @property
    def _mtp_batch_sizes(self) -> list[int]:
        return list(self.speculation.query_lens) if self.speculation and self.speculation.has_mtp else []

    @property
    def _decode_runners(self) -> list[ModelRunner]:
        return [self.runner, self.clocked_runner] if self.clocked_runner else [self.runner]


def _sizes_up_to(largest: int, extra: Set[int] = frozenset()) -> list[int]:
    """Returns sizes, largest first, that reach every kernel variant. Launchers choose by the next power of two."""
    sizes = {largest, *extra, *(1 << power for power in range(largest.bit_length()))}
    return sorted((size for size in sizes if size <= largest), reverse=True)

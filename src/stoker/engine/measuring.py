"""Wraps a rank's runner to replay a routing trace, time the waits for missed experts, and record statistics."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.engine.model_runner import ModelRunner
from stoker.engine.runner import Completion, ForwardOutput
from stoker.engine.step import Mode, Step
from stoker.experts.backend import CLOCKED_ONE_IN
from stoker.experts.stats.all_ranks import AllRankCounters
from stoker.experts.stats.recorder import Recorder


class MeasuredRunner:
    def __init__(
        self,
        runner: ModelRunner,
        collects_stats: bool,
        trace: Tensor | None,  # [MoE layers, tokens, K], to replay
        counters: AllRankCounters | None,  # with several ranks
        recorder: Recorder | None,  # on rank 0
    ) -> None:
        """Call it before `runner` is warmed up, since its graphs must use the buffers that this gives it."""
        if trace is not None:
            runner.forced_routes = trace.new_zeros(len(trace), runner.plan.max_batch_tokens, trace.shape[2])
        runner.route_log = recorder.routes if recorder else None
        self._runner, self._collects_stats, self._trace = runner, collects_stats, trace
        self._counters, self._recorder = counters, recorder
        self._decode_steps = 0
        # The same runner, with graphs of its own that also time the waits. Those are slower, so few steps use them.
        self.clocked_runner: ModelRunner | None = None
        if clocked := runner.backend.clocked_decode:
            self.clocked_runner = replace(runner, backend=replace(runner.backend, decode=clocked))

    def forward(self, step: Step) -> ForwardOutput:
        if self._trace is not None:
            self._force_routes(step, self._trace)
        if step.mode is not Mode.DECODE:
            return self._runner.forward(step)
        self._decode_steps += 1
        runner = self.clocked_runner if self.clocked_runner and self._is_clocked(step) else self._runner
        output = runner.forward(step)
        if self._counters:
            self._counters.all_reduce()
        if self._recorder:
            self._recorder.add_step([sequence.request_id for sequence in step.sequences])
        return output

    def finish(self, rows: Tensor | None = None, tokens: Tensor | None = None) -> Completion:
        return self._runner.finish(rows, tokens)

    def abort_step(self) -> None:
        self._runner.abort_step()

    def set_budget(self, nbytes: int) -> str | None:
        return self._runner.set_budget(nbytes)

    def heartbeat(self) -> int:
        return self._runner.heartbeat()

    def _is_clocked(self, step: Step) -> bool:
        if self._collects_stats:
            return self._decode_steps % CLOCKED_ONE_IN == CLOCKED_ONE_IN // 2
        return any(sequence.bench.times_waits for sequence in step.sequences)

    def _force_routes(self, step: Step, trace: Tensor) -> None:
        """Copies the routes of the step's tokens from the trace, which wraps at its end."""
        positions = [np.arange(seq.start, seq.end) + seq.bench.trace_offset for seq in step.sequences]
        indices = self._runner.device.upload(torch.from_numpy(np.concatenate(positions) % trace.shape[1]))
        assert self._runner.forced_routes is not None
        torch.index_select(trace, 1, indices, out=self._runner.forced_routes[:, : len(indices)])

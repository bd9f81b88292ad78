"""Wraps a rank's runner to replay a routing trace, impose acceptance, time the waits for misses, and record stats."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.engine.model_runner import ModelRunner
from stoker.engine.runner import Completion, ForwardOutput, NextTokens
from stoker.engine.speculation.imposed import ImposedAcceptance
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
        self._imposed = ImposedAcceptance(runner.device)
        self._current, self._unrecorded = runner, list[int]()  # the latest step's runner, and the request of each row
        # The same runner, with graphs of its own that also time the waits. Those are slower, so few steps use them.
        self.clocked_runner: ModelRunner | None = None
        if clocked := runner.backend.clocked_decode:
            self.clocked_runner = replace(runner, backend=replace(runner.backend, decode=clocked))

    def forward(self, step: Step) -> ForwardOutput:
        positions = self._imposed.draw(step)
        if self._trace is not None:
            self._force_routes(step, positions, self._trace)
        self._current, self._unrecorded = self._runner, []
        if step.mode is not Mode.DECODE:
            output = self._runner.forward(step)
            self._imposed.apply(step, output)
            return output
        self._decode_steps += 1
        if self.clocked_runner and self._is_clocked(step):
            self._current = self.clocked_runner
        output = self._current.forward(step)
        self._imposed.apply(step, output)
        if self._counters:
            self._counters.all_reduce()
        request_ids = [sequence.request_id for sequence in step.sequences for _ in range(sequence.query_len)]
        if step.has_drafts:
            self._unrecorded = request_ids
        elif self._recorder:
            self._recorder.add_step(request_ids)
        return output

    def finish(self, sampled: NextTokens | None = None) -> Completion:
        completion = self._current.finish(sampled)
        if self._recorder and self._current.acceptance:
            self._recorder.add_step(self._unrecorded, is_rejected=self._current.acceptance.batch.positions < 0)
        return completion

    def abort_step(self) -> None:
        self._runner.abort_step()

    def set_budget(self, nbytes: int) -> str | None:
        return self._runner.set_budget(nbytes)

    def sleep(self) -> str | None:
        if self.clocked_runner:
            self.clocked_runner.drop_graphs()
        return self._runner.sleep()

    def restore(self) -> str | None:
        return self._runner.restore()

    def resume(self) -> str | None:
        return self._runner.resume() or (self.clocked_runner.capture_again() if self.clocked_runner else None)

    def heartbeat(self) -> int:
        return self._runner.heartbeat()

    def _is_clocked(self, step: Step) -> bool:
        if self._collects_stats:
            return self._decode_steps % CLOCKED_ONE_IN == CLOCKED_ONE_IN // 2
        return any(sequence.bench.times_waits for sequence in step.sequences)

    def _force_routes(self, step: Step, positions: list[np.ndarray], trace: Tensor) -> None:
        """Copies the routes of the step's tokens from the trace, which wraps at its end."""
        positions = [own + seq.bench.trace_offset for own, seq in zip(positions, step.sequences, strict=True)]
        indices = self._runner.device.upload(torch.from_numpy(np.concatenate(positions) % trace.shape[1]))
        assert self._runner.forced_routes is not None
        torch.index_select(trace, 1, indices, out=self._runner.forced_routes[:, : len(indices)])

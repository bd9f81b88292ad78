"""Records the discrete choices of a real engine: each token's experts, and the keys that sparse attention selects.

Where two candidates nearly tie, rounding may pick either, and the answer then differs by far more than rounding. So the
oracle is made to repeat the engine's choices. Recording adds no kernel to a forward pass, and graphs stay in use.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch

from stoker.engine.core import Engine
from stoker.engine.model_runner import ModelRunner

UNKNOWN = -1  # stands for the choices at a position that this engine did not compute
_latest = threading.local()  # each engine has a thread of its own


@dataclass(eq=False)
class Run:
    """A request's computation since it was admitted. A preempted request has several runs, whose choices may differ."""

    tokens: list[int]
    start: int
    end: int
    prefix: "Run | None"  # the run that computed the positions before `start`
    chunks: list[dict[str, torch.Tensor]] = field(default_factory=list)

    def choices(self, kind):
        """Returns the "routes" or "selections" as [layers, positions, K], or None if the model makes no such choice."""
        if kind not in self.chunks[0]:
            return None
        own = torch.cat([chunk[kind] for chunk in self.chunks], 1).cpu().long()
        if self.prefix:
            return torch.cat([self.prefix.choices(kind)[:, : self.start], own], 1)
        return torch.nn.functional.pad(own, (0, 0, self.start, 0), value=UNKNOWN)


def run_of(logprob):
    """Returns the run that computed a `Logprob`, or None if its engine was not recorded."""
    return getattr(logprob, "run", None)


def routes_of(output):
    """Returns the routes as [layers, positions, K], for an output whose request was never preempted."""
    [run] = set(map(run_of, output.prompt_logprobs + output.logprobs))
    return run.choices("routes")


@contextmanager
def recording():
    """Records the engines that are built inside the block, for as long as they live. It also works as a decorator."""
    with (
        patch("stoker.startup.load.ModelRunner", _RecordingRunner),
        patch("stoker.startup.build.Engine", _RecordingEngine),
    ):
        yield


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, inner, **attributes):
        vars(self).update(attributes, _inner=inner)

    def __getattr__(self, name):
        return getattr(self._inner, name)


class _RecordingRunner(ModelRunner):
    """Keeps the tensors in which the last step left its routes and its layers' selections."""

    def forward(self, step):
        _latest.runner = self
        return super().forward(step)

    def _context(self, *arguments, **keywords):
        context, selections = super()._context(*arguments, **keywords), []

        def select(*arguments):
            selections.append(context.kernels.latent.select(*arguments))
            return selections[-1]

        log, sizes = context.route_log, self.resizer._sizes
        if log is None:
            log = context.batch.ids.new_empty(sizes.layers, len(context.batch.ids), sizes.top_k)
        _latest.tensors = log, selections
        kernels = _Overlay(context.kernels, latent=_Overlay(context.kernels.latent, select=select))
        return replace(context, kernels=kernels, route_log=log)

    def capture(self, key):
        super().capture(key)
        vars(self.graphs[key])["recorded"] = _latest.tensors  # each replay writes to the same tensors again

    def _replay(self, key, *arguments):
        _latest.tensors = self.graphs[key].recorded
        return super()._replay(key, *arguments)


class _RecordingEngine(Engine):
    def __init__(self, **parts):
        super().__init__(**parts)
        self._runs, self._current = [], {}

    def _launch(self, step):
        requests = self.scheduler.requests_of(step)
        pending = super()._launch(step)
        log, selections = _latest.tensors
        choices = {"routes": log.clone()}
        if selections:
            choices["selections"] = torch.stack(selections)[..., :-1]
        runs, first = list(map(self._run_for, requests, step.sequences)), 0
        for sequence, run in zip(step.sequences, runs, strict=True):
            if not run.chunks:
                self._current[sequence.request_id] = run
                self._runs.append(run)
            count = sequence.query_len
            if sequence.drafts:  # leave out the rejected ones
                count = int((_latest.runner.acceptance.batch.positions[first:][:count] >= 0).sum())
            run.chunks.append({kind: values[:, first:][:, :count] for kind, values in choices.items()})
            run.end, first = run.end + count, first + sequence.query_len
        for scored in pending.prompt_logprobs:
            _tag(scored.logprobs, [self._current[scored.request_id]] * len(scored.logprobs))
        if pending.sampled.logprobs:
            _tag(pending.sampled.logprobs, [self._current[draw.request.id] for draw in pending.sampled.draws])
        return pending

    def _run_for(self, request, sequence):
        """A cached prefix is taken to be that of the latest run which computed the same tokens."""
        is_newly_admitted = sequence.new_pages and sequence.new_pages.first == 0
        if not is_newly_admitted:
            return self._current[request.id]
        tokens, start = request.tokens, sequence.start
        sources = [run for run in self._runs if 0 < start <= run.end and run.tokens[:start] == tokens[:start]]
        return Run(tokens, start, start, sources[-1] if sources else None)


def _tag(scores, runs):
    """Makes each `Logprob` that is read from these scores carry its row's run, which its equality ignores."""
    read = scores.read

    def read_and_tag(row, *arguments):
        logprob = read(row, *arguments)
        vars(logprob)["run"] = runs[row]
        return logprob

    scores.read = read_and_tag

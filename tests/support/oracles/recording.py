"""Records the discrete choices of a real engine: each token's experts, and the keys that sparse attention selects.

Where two candidates all but tie, rounding picks either, and the answer then differs by far more than rounding. So an
oracle is made to repeat the engine's choices. Recording adds no kernel to a forward pass, and graphs stay in use.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch

from stoker.engine.runner import Runner
from stoker.engine.stepper import Stepper

UNKNOWN = -1  # in place of the choices at a position that this engine did not compute


@dataclass(eq=False)
class Run:
    """A request's computation from its admission on. A preempted request has several, whose choices may differ."""

    tokens: list[int]
    start: int
    end: int
    prefix: "Run | None"  # which computed the positions before `start`
    chunks: list[dict[str, torch.Tensor]] = field(default_factory=list)

    def choices(self, kind):
        """[layers, positions, K] of "routes" or "selections". A model without sparse attention has none of those."""
        if kind not in self.chunks[0]:
            return None
        own = torch.cat([chunk[kind] for chunk in self.chunks], 1).cpu().long()
        if self.prefix:
            return torch.cat([self.prefix.choices(kind)[:, : self.start], own], 1)
        return torch.nn.functional.pad(own, (0, 0, self.start, 0), value=UNKNOWN)


def run_of(logprob):
    """The run that computed a `Logprob`, or None if its engine was not recorded."""
    return getattr(logprob, "run", None)


def routes_of(output):
    """[layers, positions, K], for an output whose request was never preempted."""
    [run] = set(map(run_of, output.prompt_logprobs + output.logprobs))
    return run.choices("routes")


@contextmanager
def recording():
    """Engines that are built inside are recorded for as long as they live. It also serves as a decorator."""
    with patch("stoker.startup.load.Stepper", _RecordingStepper), patch("stoker.startup.load.Runner", _RecordingRunner):
        yield


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, inner, **attributes):
        vars(self).update(attributes, _inner=inner)

    def __getattr__(self, name):
        return getattr(self._inner, name)


class _RecordingStepper(Stepper):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.latest = None  # the batch of the last step, its route log, and its layers' selections
        self._captured = {}  # the same for each graph, whose replay writes to those tensors again

    def _step(self, batch, experts):
        step, selections = super()._step(batch, experts), []

        def select(*arguments):
            selections.append(step.kernels.latent.select(*arguments))
            return selections[-1]

        log = step.route_log
        if log is None:
            log = batch.ids.new_empty(self.room._sizes.layers, len(batch.ids), self.room._sizes.top_k)
        self.latest = batch, log, selections
        kernels = _Overlay(step.kernels, latent=_Overlay(step.kernels.latent, select=select))
        return replace(step, kernels=kernels, route_log=log)

    def _capture(self, packed, step):
        graph = super()._capture(packed, step)
        self._captured[id(graph)] = self.latest
        return graph

    def _replay(self, graph, packed):
        self.latest = self._captured[id(graph)]
        return super()._replay(graph, packed)


class _RecordingRunner(Runner):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._runs, self._current = [], {}

    def launch(self, chunks):
        flight = super().launch(chunks)
        batch, log, selections = self.stepper.latest
        made = {"routes": log.clone()}
        if selections:
            made["selections"] = torch.stack(selections)[..., :-1]
        # A prompt's graph has its padding before the tokens, and decode has it after them.
        first = 0 if batch.max_query_len == 1 else len(batch.ids) - sum(chunk.tokens for chunk in chunks)
        runs = [self._run_for(chunk) for chunk in chunks]
        for chunk, run in zip(chunks, runs, strict=True):
            run.chunks.append({kind: each[:, first : first + chunk.tokens] for kind, each in made.items()})
            run.end, first = chunk.end, first + chunk.tokens
            if chunk.admitted:
                self._current[chunk.request] = run
                self._runs.append(run)
        for chunk, _, scores in flight.prompt_scores:
            _tag(scores, [self._current[chunk.request]] * len(scores))
        if flight.scores:
            _tag(flight.scores, [self._current[chunk.request] for chunk in flight.sampling])
        return flight

    def _run_for(self, chunk):
        """A reused prefix is taken to be that of the latest run which computed the same tokens."""
        if not chunk.admitted:
            return self._current[chunk.request]
        tokens, start = chunk.request.tokens, chunk.start
        sources = [run for run in self._runs if 0 < start <= run.end and run.tokens[:start] == tokens[:start]]
        return Run(tokens, start, start, sources[-1] if sources else None)


def _tag(scores, runs):
    """Each `Logprob` that is read from these scores gets the run of its row. That is no part of its equality."""
    read = scores.read

    def read_and_tag(row, *arguments):
        logprob = read(row, *arguments)
        vars(logprob)["run"] = runs[row]
        return logprob

    scores.read = read_and_tag

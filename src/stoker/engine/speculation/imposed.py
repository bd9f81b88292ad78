"""For benchmarks: imposes which drafts are accepted, since a model with random weights says nothing about that.

An MTP head's drafts are accepted by lot, for `stoker bench --accept`. Lookup drafts are accepted if they match a
script, which is a recorded answer that the model is made to repeat.
"""

import random

import numpy as np
import torch

from stoker.engine.runner import ForwardOutput
from stoker.engine.step import ScheduledSequence, Step
from stoker.hardware.device import Device

_DISTANCE = 101  # in tokens of a trace, from a rejected row to the token whose routes it takes
_CERTAIN = 1e4  # a logit that always wins


class ImposedAcceptance:
    """Every rank draws the same lots. It changes nothing for requests without an `accept` or a `script`."""

    def __init__(self, device: Device) -> None:
        self._device, self._random = device, random.Random(0)
        self._accepted: dict[int, int] = {}  # by state row, in its latest step
        self._scripted: list[int] = []  # the token that each row of the latest step's logits is to pick

    def draw(self, step: Step) -> list[np.ndarray]:
        """Call it before the step. Returns each sequence's positions, for a replayed trace.

        A rejected row gets a distant position. With the next ones, it would fetch the experts of later tokens.
        """
        all_positions, self._scripted = [], []
        for sequence in step.sequences:
            start = sequence.start + (self._accepted.get(sequence.row, 0) if sequence.pending_drafts else 0)
            positions = start + np.arange(sequence.query_len)
            if script := sequence.bench.script:
                sampled = positions[sequence.query_len - sequence.num_logits :] + 1
                self._scripted += [script[min(position, len(script) - 1)] for position in sampled]
            if sequence.drafts:
                accepted = self._accepted[sequence.row] = self._count_accepted(sequence, start)
                positions[1 + accepted :] += _DISTANCE * np.arange(1, sequence.query_len - accepted)
            all_positions.append(positions)
        return all_positions

    def apply(self, step: Step, output: ForwardOutput) -> None:
        """Edits the logits, so that greedy sampling follows the script, or picks just the drafts that won the lot."""
        if output.logits is None:
            return
        if self._scripted:
            output.logits.scatter_(1, self._device.upload(torch.tensor(self._scripted)[:, None]), _CERTAIN)
        elif output.drafts and step.sequences[0].bench.accept:
            drafts = output.drafts.tokens
            accepted = torch.tensor([self._accepted[sequence.row] for sequence in step.sequences])
            values = torch.where(torch.arange(drafts.shape[1]) < accepted[:, None], _CERTAIN, -_CERTAIN)
            logits = output.logits.unflatten(0, (len(drafts), -1))[:, :-1]
            logits.scatter_(2, drafts.clamp(min=0)[..., None], self._device.upload(values)[..., None])

    def _count_accepted(self, sequence: ScheduledSequence, start: int) -> int:
        """`start` is the sequence's true position. Lookup's drafts count only if it predicted the token there too."""
        assert sequence.drafts
        depth, script = sequence.drafts.depth, sequence.bench.script
        if not script:
            lot = self._random.random()
            return sum(lot < rate for rate in sequence.bench.accept[:depth])
        predicted = sequence.drafts.tokens[start - sequence.start :][: 1 + depth]  # the first token, then the drafts
        matches = [token == wanted for token, wanted in zip(predicted, script[start : start + 1 + depth], strict=False)]
        return max(0, [*matches, False].index(False) - 1)

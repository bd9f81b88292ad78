"""For `stoker bench --accept`: decides by lot which drafts are accepted, since a random head's never would be."""

import random

import numpy as np
import torch

from stoker.engine.runner import ForwardOutput
from stoker.engine.step import Step
from stoker.hardware.device import Device

_DISTANCE = 101  # in tokens of a trace, from a rejected row to the token whose routes it takes
_CERTAIN = 1e4  # a logit that always wins


class ImposedAcceptance:
    """Every rank draws the same lots. It changes nothing for requests without `BenchControls.accept`."""

    def __init__(self, device: Device) -> None:
        self._device, self._random = device, random.Random(0)
        self._accepted: dict[int, int] = {}  # by state row, in its latest step

    def draw(self, step: Step) -> list[np.ndarray]:
        """Call it before the step. Returns each sequence's positions, for a replayed trace.

        A rejected row gets a distant position. With the next ones, it would fetch the experts of later tokens.
        """
        all_positions = []
        for sequence in step.sequences:
            start = sequence.start + (self._accepted.get(sequence.row, 0) if sequence.pending_drafts else 0)
            positions = start + np.arange(sequence.query_len)
            if sequence.drafts:
                lot, rates = self._random.random(), sequence.bench.accept[: sequence.drafts.depth]
                accepted = self._accepted[sequence.row] = sum(lot < rate for rate in rates)
                positions[1 + accepted :] += _DISTANCE * np.arange(1, sequence.query_len - accepted)
            all_positions.append(positions)
        return all_positions

    def apply(self, step: Step, output: ForwardOutput) -> None:
        """Edits the logits, so that greedy sampling picks each draft that is to be accepted, and no other."""
        if not (output.drafts and step.sequences[0].bench.accept and output.logits is not None):
            return
        drafts = output.drafts.tokens
        accepted = torch.tensor([self._accepted[sequence.row] for sequence in step.sequences])
        values = torch.where(torch.arange(drafts.shape[1]) < accepted[:, None], _CERTAIN, -_CERTAIN)
        logits = output.logits.unflatten(0, (len(drafts), -1))[:, :-1]
        logits.scatter_(2, drafts.clamp(min=0)[..., None], self._device.upload(values)[..., None])

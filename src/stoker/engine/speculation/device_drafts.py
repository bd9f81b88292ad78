"""Decides a step's drafts on the device, since the host may not know yet how the step before it ended."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.engine.step import Step
from stoker.hardware.device import Device
from stoker.options import MAX_DRAFT_TOKENS
from stoker.state.pool import StatePool

_MOST_TOKENS = 2 * MAX_DRAFT_TOKENS + 1  # in `Drafts.tokens`


@dataclass(frozen=True)
class StepDrafts:
    """A step's drafts as [sequences, query length - 1], where -1 is an unused row. A copy is on its way to the host."""

    tokens: Tensor
    _on_host: Tensor
    _copied: torch.Event | None

    @classmethod
    def of(cls, device: Device, tokens: Tensor) -> "StepDrafts":
        return cls(tokens, tokens.to("cpu", non_blocking=True), device.record_event())

    def read(self) -> list[list[int]]:
        """Returns each sequence's drafts. It waits for them, but not for the forward pass that verifies them."""
        if self._copied:
            self._copied.synchronize()
        return [[token for token in row if token >= 0] for row in self._on_host.tolist()]


def resolve_drafts(device: Device, pool: StatePool, step: Step, from_head: Tensor | None) -> Tensor:
    """Returns `StepDrafts.tokens`: the host's predictions where they have held so far, and otherwise the head's.

    Call it before the step's forward pass, which advances the lengths.
    """
    table = []
    for sequence in step.sequences:
        assert sequence.drafts
        [known], tokens = sequence.token_ids or [-1], sequence.drafts.tokens
        padding = [-1] * (_MOST_TOKENS - len(tokens))
        table.append([sequence.row, sequence.start, known, sequence.drafts.depth, *tokens, *padding])
    rows, starts, known_ids, depths, predicted = device.upload(torch.tensor(table)).split([1, 1, 1, 1, _MOST_TOKENS], 1)
    is_pending, columns = known_ids < 0, torch.arange(step.sequences[0].query_len, device=device.torch)
    ahead = predicted.gather(1, (pool.lengths[rows] - starts) * is_pending + columns)
    has_held = ahead[:, :1] == torch.where(is_pending, pool.last_tokens[rows], known_ids)
    drafts = torch.where(has_held, ahead[:, 1:], -1 if from_head is None else from_head)
    return drafts.masked_fill_(columns[1:] > depths, -1)

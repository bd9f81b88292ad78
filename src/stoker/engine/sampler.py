"""Picks tokens on the device, without waiting for it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.engine.request import Request
from stoker.engine.sampling import Sampling
from stoker.hardware.device import Device

_GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, device: Device, rows: int, vocab_size: int) -> None:
        self._device = device
        self._generator = torch.Generator(device.torch)
        # For requests with penalties: twice a token's count in the answer, plus one if the prompt has it.
        self._seen = torch.zeros(rows, vocab_size, dtype=torch.int32, device=device.torch)

    def admit(self, request: Request, row: int) -> None:
        if request.sampling.has_penalties:
            tokens, vocab_size = torch.tensor(request.tokens), self._seen.shape[1]
            in_prompt = tokens[: request.prompt_tokens].bincount(minlength=vocab_size) > 0
            in_answer = tokens[request.prompt_tokens :].bincount(minlength=vocab_size)
            self._seen[row].copy_(self._device.upload(2 * in_answer + in_prompt))

    def sample(self, logits: Tensor, requests: Sequence[Request], positions: Sequence[int], rows: Tensor) -> Tensor:
        """A token for each row of `logits`, which is left as it is. `positions` are those of the new tokens."""
        settings = [request.sampling for request in requests]
        if any(request.constraint or request.sampling.logit_bias for request in requests):
            logits = self._steer(logits, requests)
        penalised = any(each.has_penalties for each in settings)
        if penalised:
            logits = self._penalise(logits, settings, rows)
        if any(each.temperature >= _GREEDY_BELOW for each in settings):
            logits = self._truncate(logits, settings) + self._gumbel_noise(logits, requests, positions)
        tokens = logits.argmax(-1)
        if penalised:
            self._seen[rows, tokens] += 2
        return tokens

    def _columns(self, values: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return self._device.upload(torch.tensor(values, dtype=torch.float32)).split(1, dim=1)

    def _steer(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        logits, upload = logits.clone(), self._device.upload
        for row, request in zip(logits, requests, strict=True):
            if bias := request.sampling.logit_bias:
                row.index_add_(
                    0, upload(torch.tensor([*bias])), upload(torch.tensor([*bias.values()], dtype=row.dtype))
                )
            if request.constraint:
                bits = np.unpackbits(np.frombuffer(request.constraint.mask.result(), np.uint8), bitorder="little")
                row.masked_fill_(upload(torch.from_numpy(bits[: len(row)] == 0)), -math.inf)
        return logits

    def _penalise(self, logits: Tensor, settings: Sequence[Sampling], rows: Tensor) -> Tensor:
        repetition, presence, frequency = self._columns(
            [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in settings]
        )
        seen = self._seen[rows]
        counts = seen >> 1
        logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        return logits - presence * (counts > 0) - frequency * counts

    def _truncate(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """Logits over temperature, at most zero, and -inf for what top-k, top-p and min-p leave out."""
        vocab_size = logits.shape[1]
        top_ks = [min(each.top_k, vocab_size) if each.top_k > 0 else vocab_size for each in settings]
        ranked = [k < vocab_size or each.top_p < 1 for k, each in zip(top_ks, settings, strict=True)]
        temperature, top_k, top_p, floor, is_ranked = self._columns(
            [
                (
                    min(max(each.temperature, _GREEDY_BELOW), 1e30),
                    k,
                    each.top_p if each.top_p < 1 else math.inf,
                    math.log(each.min_p) if each.min_p else -math.inf,
                    rank,
                )
                for each, k, rank in zip(settings, top_ks, ranked, strict=True)
            ]
        )
        logits = (logits - logits.amax(-1, keepdim=True)) / temperature
        if any(ranked):
            top = logits.topk(max(k for k, rank in zip(top_ks, ranked, strict=True) if rank)).values
            in_top_k = torch.arange(top.shape[1], device=top.device) < top_k
            shares = top.masked_fill(~in_top_k, -math.inf).softmax(-1)
            kept = (in_top_k & (shares.cumsum(-1) - shares < top_p)).sum(-1, keepdim=True).clamp(min=1)
            floor = torch.where(is_ranked > 0, torch.maximum(floor, top.gather(1, kept - 1)), floor)
        return logits.masked_fill(logits < floor, -math.inf)

    def _gumbel_noise(self, logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> Tensor:
        """The largest logit plus this noise is a draw from the softmax.

        The noise depends only on a request's seed and position, not on its batch, a preemption or a discarded step.
        """
        noise = torch.ones_like(logits)
        for row, request, position in zip(noise, requests, positions, strict=True):
            if request.sampling.temperature >= _GREEDY_BELOW:
                row.exponential_(generator=self._generator.manual_seed(hash((request.seed, position)) % 2**63))
        return -noise.clamp_(min=1e-20).log_()

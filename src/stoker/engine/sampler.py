"""Picks tokens on the device, without waiting for it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.engine.request import Request
from stoker.hardware.device import Device
from stoker.sampling import Sampling

_GREEDY_BELOW = 1e-5
_BAN = -1e30  # a bias that is still finite, so that a grammar which allows only banned tokens gets one of them


class Sampler:
    def __init__(self, device: Device, rows: int, vocab_size: int) -> None:
        self._device = device
        self._generator = torch.Generator(device.torch)
        # For requests with penalties: twice a token's count in the answer, plus one if the prompt has it.
        # With `repeat_last_n`, twice its count in that window.
        self._seen = torch.zeros(rows, vocab_size, dtype=torch.int32, device=device.torch)

    def admit(self, request: Request, row: int) -> None:
        if not request.sampling.has_penalties:
            return
        tokens, vocab_size = torch.tensor(request.tokens), self._seen.shape[1]
        if request.sampling.repeat_last_n is None:
            in_prompt = tokens[: request.prompt_tokens].bincount(minlength=vocab_size) > 0
            seen = 2 * tokens[request.prompt_tokens :].bincount(minlength=vocab_size) + in_prompt
        else:  # with the token before the window, since every step begins by removing that one
            seen = 2 * tokens[max(0, _before_window(request.sampling, len(tokens))) :].bincount(minlength=vocab_size)
        self._seen[row].copy_(self._device.upload(seen))

    def sample(self, logits: Tensor, requests: Sequence[Request], positions: Sequence[int], rows: Tensor) -> Tensor:
        """A token for each row of `logits`, which is left as it is. `positions` are those of the new tokens."""
        settings = [request.sampling for request in requests]
        biases = list(map(_biases, requests, positions))
        if any(biases) or any(request.constraint for request in requests):
            logits = self._steer(logits, requests, biases)
        penalised = any(each.has_penalties for each in settings)
        if penalised:
            self._slide_windows(requests, positions, rows)
            logits = self._penalise(logits, settings, rows)
        if any(each.temperature >= _GREEDY_BELOW for each in settings):
            logits = self._truncate(logits, settings) + self._gumbel_noise(logits, requests, positions)
        tokens = logits.argmax(-1)
        if penalised:
            self._seen[rows, tokens] += 2
        return tokens

    def _columns(self, values: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return self._device.upload(torch.tensor(values, dtype=torch.float32)).split(1, dim=1)

    def _steer(self, logits: Tensor, requests: Sequence[Request], biases: Sequence[Mapping[int, float]]) -> Tensor:
        logits, upload = logits.to(torch.float32, copy=True), self._device.upload
        for row, request, bias in zip(logits, requests, biases, strict=True):
            if bias:
                values = torch.tensor([*bias.values()], dtype=row.dtype).clamp(min=_BAN)
                row.index_add_(0, upload(torch.tensor([*bias])), upload(values))
            if request.constraint:
                bits = np.unpackbits(np.frombuffer(request.constraint.mask.result(), np.uint8), bitorder="little")
                row.masked_fill_(upload(torch.from_numpy(bits[: len(row)] == 0)), -math.inf)
        return logits

    def _slide_windows(self, requests: Sequence[Request], positions: Sequence[int], rows: Tensor) -> None:
        """Forgets the token that has left each window. It is at least two back, so the host has already seen it."""
        leaving = [
            (index, request.tokens[before])
            for index, (request, position) in enumerate(zip(requests, positions, strict=True))
            if (before := _before_window(request.sampling, position)) >= 0
        ]
        if leaving:
            indices, tokens = self._device.upload(torch.tensor(leaving)).unbind(1)
            self._seen[rows[indices], tokens] -= 2

    def _penalise(self, logits: Tensor, settings: Sequence[Sampling], rows: Tensor) -> Tensor:
        repetition, presence, frequency = self._columns(
            [
                (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
                if each.has_penalties
                else (1, 0, 0)
                for each in settings
            ]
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


def _biases(request: Request, position: int) -> Mapping[int, float]:
    """Its `logit_bias`, and a ban on its stop tokens until it has `min_tokens`."""
    if position - request.prompt_tokens >= request.sampling.min_tokens:
        return request.sampling.logit_bias
    return {**request.sampling.logit_bias, **dict.fromkeys(request.stop_ids, -math.inf)}


def _before_window(sampling: Sampling, position: int) -> int:
    """The position just before the tokens that are penalised at `position`. It is negative if there is none."""
    window = sampling.repeat_last_n or -1
    return position - window - 1 if window > 0 else -1

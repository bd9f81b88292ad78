"""Picks each request's next token on the device, without waiting for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.engine.logprobs import Logprobs
from stoker.engine.request import Request
from stoker.hardware.device import Device
from stoker.sampling import Sampling

_GREEDY_BELOW = 1e-5
_BAN = -1e30  # a bias that is still finite, so that a grammar which allows only banned tokens gets one of them


@dataclass(frozen=True)
class Sampled:
    """A token for each of `requests`. `host_tokens` and `logprobs` are valid only once the step has ended."""

    requests: Sequence[Request]
    host_tokens: Tensor
    rows: Tensor | None = None  # the requests' state rows, on the device
    tokens: Tensor | None = None  # on the device
    logprobs: Logprobs | None = None  # if any of the requests wants them


class Sampler:
    """A request may be sampled only once all of its earlier tokens have been committed and its mask is ready."""

    def __init__(self, device: Device, rows: int, vocab_size: int) -> None:
        self._device = device
        self._generator = torch.Generator(device.torch)
        # For penalties, by state row: twice a token's count in the answer, plus one if the prompt has it.
        # With `repeat_last_n`, twice its count in that window.
        self._counts = torch.zeros(rows, vocab_size, dtype=torch.int32, device=device.torch)
        self._counted: dict[
            int, tuple[int, int]
        ] = {}  # by state row: the id and the length of the request that was counted
        self._masks: dict[int, tuple[bytes, Tensor]] = {}  # by state row: the last grammar mask, and what it forbids
        self._bits = device.upload(1 << torch.arange(8, dtype=torch.uint8))

    def sample(self, requests: Sequence[Request], logits: Tensor | None) -> Sampled:
        """`logits` has a row for each request, and is left as it is."""
        if logits is None:
            return Sampled([], torch.empty(0))
        rows = self._device.upload(torch.tensor([request.row for request in requests]))
        tokens = self.pick(requests, logits, rows)
        tops = [request.sampling.logprobs for request in requests if request.sampling.logprobs is not None]
        logprobs = Logprobs(logits, tokens, max(tops)) if tops else None
        return Sampled(requests, tokens.to("cpu", non_blocking=True), rows, tokens, logprobs)

    def pick(self, requests: Sequence[Request], logits: Tensor, rows: Tensor) -> Tensor:
        settings, biases = [request.sampling for request in requests], list(map(_biases, requests))
        if any(biases) or any(request.constraint for request in requests):
            logits = self._apply_biases_and_masks(logits, requests, biases)
        has_penalties = any(sampling.has_penalties for sampling in settings)
        if has_penalties:
            self._update_counts(requests, rows)
            logits = self._penalise(logits, settings, rows)
        if any(sampling.temperature >= _GREEDY_BELOW for sampling in settings):
            logits = self._truncate(logits, settings) + self._gumbel_noise(logits, requests)
        tokens = logits.argmax(-1)
        if has_penalties:
            self._counts[rows, tokens] += 2
            self._counted |= {request.row: (request.id, len(request.tokens) + 1) for request in requests}
        return tokens

    def _columns(self, values: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return self._device.upload(torch.tensor(values, dtype=torch.float32)).split(1, dim=1)

    def _apply_biases_and_masks(
        self, logits: Tensor, requests: Sequence[Request], biases: Sequence[Mapping[int, float]]
    ) -> Tensor:
        logits, upload = logits.to(torch.float32, copy=True), self._device.upload
        for row, request, bias in zip(logits, requests, biases, strict=True):
            if bias:
                values = torch.tensor([*bias.values()], dtype=row.dtype).clamp(min=_BAN)
                row.index_add_(0, upload(torch.tensor([*bias])), upload(values))
            if request.constraint:
                row.masked_fill_(self._forbidden(request.row, request.constraint.mask.result())[: len(row)], -math.inf)
        return logits

    def _forbidden(self, row: int, mask: bytes) -> Tensor:
        """Unpacks a mask on the device. While the model thinks or writes a string, the mask repeats and is reused."""
        if row not in self._masks or self._masks[row][0] != mask:
            packed = self._device.upload(torch.frombuffer(bytearray(mask), dtype=torch.uint8))
            self._masks[row] = mask, (packed[:, None] & self._bits).flatten() == 0
        return self._masks[row][1]

    def _update_counts(self, requests: Sequence[Request], rows: Tensor) -> None:
        """Counts the tokens of requests that are new to their rows, and drops the token that has left each window."""
        leaving = []
        for index, request in enumerate(requests):
            counted = self._counted.pop(request.row, None)  # so that the row is counted again if sampling breaks off
            if request.sampling.has_penalties and counted != (request.id, len(request.tokens)):
                self._counts[request.row].copy_(self._device.upload(_count_tokens(request, self._counts.shape[1])))
            elif start := _window_start(request):
                leaving.append((index, request.tokens[start - 1]))
        if leaving:
            indices, tokens = self._device.upload(torch.tensor(leaving)).unbind(1)
            self._counts[rows[indices], tokens] -= 2

    def _penalise(self, logits: Tensor, settings: Sequence[Sampling], rows: Tensor) -> Tensor:
        repetition, presence, frequency = self._columns(
            [
                (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
                if sampling.has_penalties
                else (1, 0, 0)
                for sampling in settings
            ]
        )
        seen = self._counts[rows]
        counts = seen >> 1
        logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        return logits - presence * (counts > 0) - frequency * counts

    def _truncate(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """Returns logits over temperature, shifted to peak at zero, with -inf for what top-k, top-p and min-p cut."""
        vocab_size = logits.shape[1]
        top_ks = [min(sampling.top_k, vocab_size) if sampling.top_k > 0 else vocab_size for sampling in settings]
        sorts = [k < vocab_size or sampling.top_p < 1 for k, sampling in zip(top_ks, settings, strict=True)]
        temperature, top_k, top_p, floor, is_sorted = self._columns(
            [
                (
                    min(max(sampling.temperature, _GREEDY_BELOW), 1e30),
                    k,
                    sampling.top_p if sampling.top_p < 1 else math.inf,
                    math.log(sampling.min_p) if sampling.min_p else -math.inf,
                    needs_sort,
                )
                for sampling, k, needs_sort in zip(settings, top_ks, sorts, strict=True)
            ]
        )
        logits = (logits - logits.amax(-1, keepdim=True)) / temperature
        if any(sorts):
            top = logits.topk(max(k for k, needs_sort in zip(top_ks, sorts, strict=True) if needs_sort)).values
            in_top_k = torch.arange(top.shape[1], device=top.device) < top_k
            shares = top.masked_fill(~in_top_k, -math.inf).softmax(-1)
            kept = (in_top_k & (shares.cumsum(-1) - shares < top_p)).sum(-1, keepdim=True).clamp(min=1)
            floor = torch.where(is_sorted > 0, torch.maximum(floor, top.gather(1, kept - 1)), floor)
        return logits.masked_fill(logits < floor, -math.inf)

    def _gumbel_noise(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """Returns noise such that the argmax of logits plus noise is a draw from their softmax.

        The noise depends only on a request's seed and position, so neither its batch nor a preemption changes a draw.
        """
        noise = torch.ones_like(logits)
        for row, request in zip(noise, requests, strict=True):
            if request.sampling.temperature >= _GREEDY_BELOW:
                seed = hash((request.seed, len(request.tokens))) % 2**63
                row.exponential_(generator=self._generator.manual_seed(seed))
        return -noise.clamp_(min=1e-20).log_()


def _biases(request: Request) -> Mapping[int, float]:
    """Returns the request's `logit_bias`, with a ban on its stop tokens until it has `min_tokens`."""
    if len(request.tokens) - len(request.prompt) >= request.sampling.min_tokens:
        return request.sampling.logit_bias
    return {**request.sampling.logit_bias, **dict.fromkeys(request.stop_ids, -math.inf)}


def _window_start(request: Request) -> int:
    """Returns the position of the first token that `repeat_last_n` penalises."""
    window = request.sampling.repeat_last_n or -1
    return max(0, len(request.tokens) - window) if window > 0 else 0


def _count_tokens(request: Request, vocab_size: int) -> Tensor:
    tokens, prompt_tokens = torch.tensor(request.tokens), len(request.prompt)
    if request.sampling.repeat_last_n is not None:
        return 2 * tokens[_window_start(request) :].bincount(minlength=vocab_size)
    in_prompt = tokens[:prompt_tokens].bincount(minlength=vocab_size) > 0
    return 2 * tokens[prompt_tokens:].bincount(minlength=vocab_size) + in_prompt

"""Picks each request's next token on the device, without waiting for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.engine.logprobs import Logprobs
from stoker.engine.request import Request
from stoker.engine.runner import NextTokens
from stoker.hardware.device import Device
from stoker.sampling import Sampling

_GREEDY_BELOW = 1e-5
_BAN = -1e30  # a bias that is still finite, so that a grammar which allows only banned tokens gets one of them

KeptTokens = dict[Request, list[tuple[int, int]]]  # each request's new tokens, with their rows in `Sampled`


@dataclass(frozen=True)
class Draft:
    """One request's drafts. Each has a row of logits, and with a grammar a mask, for the token after it."""

    tokens: Sequence[int]
    logits: Tensor
    masks: Sequence[bytes | None] = ()


class Draw(NamedTuple):
    """One token to sample: the one that follows a request's tokens and `drafts`."""

    request: Request
    drafts: Sequence[int]
    mask: bytes | None

    @property
    def position(self) -> int:
        return len(self.request.tokens) + len(self.drafts)


@dataclass(frozen=True)
class Sampled:
    """A token for each of `draws`. `host_tokens` and `logprobs` are valid only once the step has ended."""

    draws: Sequence[Draw]
    host_tokens: Tensor
    next_tokens: NextTokens | None = None
    logprobs: Logprobs | None = None  # if any of the requests wants them

    @property
    def drafts(self) -> dict[Request, Sequence[int]]:
        """All the drafts of each request that was sampled."""
        return {draw.request: draw.drafts for draw in self.draws}

    def kept(self) -> KeptTokens:
        """A draw counts if all drafts before it were sampled too."""
        kept: KeptTokens = {}
        for row, (draw, token) in enumerate(zip(self.draws, self.host_tokens.tolist(), strict=True)):
            own = kept.setdefault(draw.request, [])
            if [earlier for earlier, _ in own] == list(draw.drafts):
                own.append((token, row))
        return kept


class Sampler:
    """A request may be sampled only once all of its earlier tokens have been committed and its mask is ready.

    A draft is accepted if it is the token that was sampled before it. So drafts cannot change what is sampled.
    """

    def __init__(self, device: Device, rows: int, vocab_size: int) -> None:
        self._device = device
        self._generator = torch.Generator(device.torch)
        # For penalties, by state row: twice a token's count in the answer, plus one if the prompt has it.
        # With `repeat_last_n`, twice its count in that window.
        self._counts = torch.zeros(rows, vocab_size, dtype=torch.int32, device=device.torch)
        self._counted: dict[int, tuple[int, int]] = {}  # by state row: the id and length of the request last counted
        self._masks: dict[int, tuple[bytes, Tensor]] = {}  # by state row: the last grammar mask, and what it forbids
        self._bits = device.upload(1 << torch.arange(8, dtype=torch.uint8))

    def sample(
        self, requests: Sequence[Request], logits: Tensor | None, drafts: Mapping[Request, Draft] | None = None
    ) -> Sampled:
        """`logits` has a row for each request, and is left as it is."""
        if logits is None:
            return Sampled([], torch.empty(0))
        draws = [Draw(each, (), each.constraint.mask.result() if each.constraint else None) for each in requests]
        drafts = {request: drafts[request] for request in requests if request in drafts} if drafts else {}
        for request, draft in drafts.items():
            masks: Sequence[bytes | None] = draft.masks or [None] * len(draft.tokens)
            draws += [Draw(request, draft.tokens[:depth], mask) for depth, mask in enumerate(masks, 1)]
        if len(draws) > len(requests):
            logits = torch.cat([logits, *(draft.logits[: len(draft.tokens)] for draft in drafts.values())])
        tokens = self.pick(draws, logits)
        tops = [request.sampling.logprobs for request in requests if request.sampling.logprobs is not None]
        logprobs = Logprobs(logits, tokens, max(tops)) if tops else None
        return Sampled(draws, tokens.to("cpu", non_blocking=True), self._next_tokens(requests, draws, tokens), logprobs)

    def pick(self, draws: Sequence[Draw], logits: Tensor) -> Tensor:
        settings, biases = [draw.request.sampling for draw in draws], list(map(_biases, draws))
        if any(biases) or any(draw.mask for draw in draws):
            logits = self._apply_biases_and_masks(logits, draws, biases)
        if any(sampling.has_penalties for sampling in settings):
            logits = self._penalise(logits, settings, self._token_counts(draws))
        if any(sampling.temperature >= _GREEDY_BELOW for sampling in settings):
            logits = self._truncate(logits, settings) + self._gumbel_noise(logits, draws)
        return logits.argmax(-1)

    def _next_tokens(self, requests: Sequence[Request], draws: Sequence[Draw], tokens: Tensor) -> NextTokens:
        """Does on the device what `Sampled.kept` does on the host."""
        rows = self._device.upload(torch.tensor([request.row for request in requests]))
        if len(draws) == len(requests):
            return NextTokens(rows, tokens)
        # For each request and depth: the index of the draw, and the draft that it must equal.
        indices = np.zeros((len(requests), 1 + max(len(draw.drafts) for draw in draws)), np.int64)
        wanted = np.full_like(indices, -1)
        for index, draw in enumerate(draws):
            own, depth = requests.index(draw.request), len(draw.drafts)
            indices[own, depth], wanted[own, :depth] = index, draw.drafts
        table = self._device.upload(torch.from_numpy(np.stack([indices, wanted])))
        sampled = tokens[table[0]]
        accepted = (sampled == table[1]).cumprod(1).sum(1)
        return NextTokens(rows, sampled.gather(1, accepted[:, None])[:, 0], accepted)

    def _columns(self, values: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return self._device.upload(torch.tensor(values, dtype=torch.float32)).split(1, dim=1)

    def _apply_biases_and_masks(
        self, logits: Tensor, draws: Sequence[Draw], biases: Sequence[Mapping[int, float]]
    ) -> Tensor:
        logits, upload = logits.to(torch.float32, copy=True), self._device.upload
        for row, draw, bias in zip(logits, draws, biases, strict=True):
            if bias:
                values = torch.tensor([*bias.values()], dtype=row.dtype).clamp(min=_BAN)
                row.index_add_(0, upload(torch.tensor([*bias])), upload(values))
            if draw.mask:
                row.masked_fill_(self._forbidden(draw.request.row, draw.mask)[: len(row)], -math.inf)
        return logits

    def _forbidden(self, row: int, mask: bytes) -> Tensor:
        """Unpacks a mask on the device. While the model thinks or writes a string, the mask repeats and is reused."""
        if row not in self._masks or self._masks[row][0] != mask:
            packed = self._device.upload(torch.frombuffer(bytearray(mask), dtype=torch.uint8))
            self._masks[row] = mask, (packed[:, None] & self._bits).flatten() == 0
        return self._masks[row][1]

    def _token_counts(self, draws: Sequence[Draw]) -> Tensor:
        """Returns a row like those of `_counts` for each draw. Only committed tokens are kept in `_counts` itself."""
        committed, drafted, counted = [], [], {}
        for index, (request, drafts, _) in enumerate(draws):
            if not request.sampling.has_penalties:
                continue
            if drafts:
                drafted += [(index, *change) for change in _count_changes(request, len(request.tokens), drafts)]
                continue
            request_id, length = self._counted.pop(request.row, (None, 0))  # so that a failure below forces a recount
            if request_id == request.id:
                committed += [(request.row, *change) for change in _count_changes(request, length, ())]
            else:
                self._counts[request.row].copy_(self._device.upload(_count_tokens(request, self._counts.shape[1])))
            counted[request.row] = request.id, len(request.tokens)
        self._add_counts(self._counts, committed)
        self._counted |= counted
        counts = self._counts[self._device.upload(torch.tensor([draw.request.row for draw in draws]))]
        self._add_counts(counts, drafted)
        return counts

    def _add_counts(self, counts: Tensor, changes: Sequence[tuple[int, int, int]]) -> None:
        """Each change is a row, a token and an amount."""
        if changes:
            flat = [(row * counts.shape[1] + token, amount) for row, token, amount in changes]
            indices, amounts = self._device.upload(torch.tensor(flat)).unbind(1)
            counts.view(-1).index_add_(0, indices, amounts.int())

    def _penalise(self, logits: Tensor, settings: Sequence[Sampling], seen: Tensor) -> Tensor:
        repetition, presence, frequency = self._columns(
            [
                (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
                if sampling.has_penalties
                else (1, 0, 0)
                for sampling in settings
            ]
        )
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

    def _gumbel_noise(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Returns noise such that the argmax of logits plus noise is a draw from their softmax.

        The noise depends only on a request's seed and position, so no batch, draft or preemption changes a draw.
        """
        noise = torch.ones_like(logits)
        for row, draw in zip(noise, draws, strict=True):
            if draw.request.sampling.temperature >= _GREEDY_BELOW:
                seed = hash((draw.request.seed, draw.position)) % 2**63
                row.exponential_(generator=self._generator.manual_seed(seed))
        return -noise.clamp_(min=1e-20).log_()


def _biases(draw: Draw) -> Mapping[int, float]:
    """Returns the request's `logit_bias`, with a ban on its stop tokens until it has `min_tokens`."""
    request = draw.request
    if draw.position - len(request.prompt) >= request.sampling.min_tokens:
        return request.sampling.logit_bias
    return {**request.sampling.logit_bias, **dict.fromkeys(request.stop_ids, -math.inf)}


def _window_start(request: Request, length: int) -> int:
    """Returns the position of the first token that `repeat_last_n` penalises, in a sequence of this length."""
    window = request.sampling.repeat_last_n or -1
    return max(0, length - window) if window > 0 else 0


def _count_changes(request: Request, length: int, drafts: Sequence[int]) -> list[tuple[int, int]]:
    """Returns how the counts of the first `length` tokens change with the later ones and `drafts`, by token."""
    added = [*request.tokens[length:], *drafts]
    first, end = _window_start(request, length), _window_start(request, length + len(added))
    left = [*request.tokens[first:end], *drafts][: end - first]
    return [(token, 2) for token in added] + [(token, -2) for token in left]


def _count_tokens(request: Request, vocab_size: int) -> Tensor:
    tokens, prompt_tokens = torch.tensor(request.tokens), len(request.prompt)
    if request.sampling.repeat_last_n is not None:
        return 2 * tokens[_window_start(request, len(tokens)) :].bincount(minlength=vocab_size)
    in_prompt = tokens[:prompt_tokens].bincount(minlength=vocab_size) > 0
    return 2 * tokens[prompt_tokens:].bincount(minlength=vocab_size) + in_prompt

"""The n-gram ops in plain PyTorch. They are the reference, and the CPU runs them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from stoker.kernels.ngrams.ops import Hashing, Injection
from stoker.kernels.ops import Batch


def _hashed(history: Sequence[Tensor], hashing: Hashing) -> Tensor:
    """Returns table rows as [T, heads]. history[n] holds the id that is n positions before each token."""
    mixed, hashes, earlier = history[0] * hashing.multipliers[0], [], None
    for age in range(1, len(history)):
        earlier = (
            history[age] if earlier is None else history[age].masked_fill(earlier == hashing.end_id, hashing.end_id)
        )
        mixed = mixed ^ earlier * hashing.multipliers[age]
        hashes.append(mixed[:, None].expand(-1, len(hashing.sizes) // (len(history) - 1)))
    return torch.cat(hashes, 1) % hashing.sizes + hashing.offsets


def find_rows(batch: Batch, recent: Tensor, hashing: Hashing) -> tuple[Tensor, Tensor]:
    ids = batch.ids.float()[:, None]
    earlier = (earlier_rows(ids, batch, recent, age, hashing.end_id) for age in range(1, len(hashing.multipliers)))
    return ids, _hashed([column[:, 0].long() for column in (ids, *earlier)], hashing).int()


def inject(streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, injection: Injection) -> Tensor:
    """Takes the streams one at a time, so that it needs little more memory than the GPU's kernels."""
    count, hidden = streams.shape[1:]
    inputs, normed = streams.new_empty(streams.shape), partial(rms_norm, normalized_shape=[hidden], eps=injection.eps)
    for index in range(count):
        stream, own, cols = streams[:, index], inputs[:, index], slice(index * hidden, (index + 1) * hidden)
        logits = normed(projected[:, index]).mul_(normed(stream)).mul_(injection.agreement[index]).sum(1, keepdim=True)
        own.copy_(_sigmoid(logits.abs().clamp(min=1e-6).sqrt() * logits.sign()) * projected[:, -1])
        stream += own
        own.copy_(normed(own).mul_(injection.norm[index]))
        filters = injection.filters[:, cols]
        total = own * filters[0]
        for tap in range(1, len(filters)):
            total.addcmul_(earlier_rows(own, batch, recent[..., cols], tap * injection.spacing), filters[tap])
        stream += total.mul_(_sigmoid(total))
    return inputs.flatten(1)


def earlier_rows(x: Tensor, batch: Batch, recent: Tensor, age: int, before_start: float = 0.0) -> Tensor:
    """Returns, for each token, the row of `x` that its sequence had `age` positions before."""
    tokens, positions = (torch.arange(len(x), device=x.device) - age).clamp(min=0), batch.positions - age
    in_step = (batch.rows[tokens] == batch.rows) & (batch.positions[tokens] == positions)
    rows = torch.where(in_step[:, None], x[tokens], recent[batch.rows, positions % recent.shape[1]])
    return rows.masked_fill_(positions[:, None] < 0, before_start)


def _sigmoid(x: Tensor) -> Tensor:
    """Gives an element the same bits wherever it lies. torch's sigmoid and SiLU round a tensor's last few otherwise."""
    return x.neg().exp_().add_(1).reciprocal_()

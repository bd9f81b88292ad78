"""Flash-Next's per-layer embedding: each stream takes as much of its n-grams' rows as it agrees with them.

A model has one or two such blocks, so its arithmetic is left to torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.kernels.lines.recent import earlier_rows
from stoker.kernels.ops import Batch
from stoker.layers.linear import Linear
from stoker.layers.ngram_table import NgramTable
from stoker.layers.step import Step
from stoker.state.profile import SlotSpec


class NgramEmbedding:
    def __init__(self, weights: Weights, module: str, config: Config, index: int) -> None:
        hidden, count, taps = config.hidden_size, config.hc_count, config.ple_conv_kernel_size
        self.table, self._eps = NgramTable(weights, f"{module}.ple_embedding", config, index), config.rms_norm_eps
        rows = {f"{module}.key_proj": count * hidden, f"{module}.value_proj": hidden}
        self._project = Linear.load(weights, rows, self.table.width, role="plain")
        key, query, self._conv_norm = (
            (weights.vector(f"{module}.norm_{name}.weight", count * hidden) + 1).view(count, hidden)
            for name in ("key", "query", "conv")
        )
        self._agreement = key * query * hidden**-0.5
        filters = weights.vector(f"{module}.conv1d.weight", count * hidden, 1, taps)[:, 0]
        self._filters = filters.T.flip(0).contiguous()  # the newest tap first; they are an n-gram's length apart
        self._reach = max(1, (taps - 1) * self.table.length)
        # Token ids, which float32 holds exactly, and the convolution's inputs.
        self.state_specs = SlotSpec(self.table.length - 1), SlotSpec(self._reach * count * hidden)
        self.activation_bytes = 28 * count * hidden

    def __call__(self, step: Step, streams: Tensor, state: Sequence[Any]) -> None:
        kernels, recent = step.kernels, state[1].unflatten(1, (self._reach, -1))
        projected = self._project(kernels, self._look_up(step, state[0][..., None])).view(
            len(streams), -1, streams.shape[2]
        )
        inputs = torch.empty_like(streams).flatten(1)
        kernels.in_torch(lambda: self._add(step.batch, streams, projected, inputs, recent))
        kernels.lines.keep_recent(inputs, step.batch, recent)

    def _look_up(self, step: Step, recent_ids: Tensor) -> Tensor:
        kernels, batch, table, tokens = step.kernels, step.batch, self.table, len(step.batch.ids)
        ids = recent_ids.new_empty(tokens, 1)
        kernels.in_torch(
            lambda: ids[:, 0].copy_(batch.ids.where(batch.ids >= 0, step.sampled[(-1 - batch.ids).clamp(min=0)]))
        )
        if table.staged is not None:  # the ids are kept all the same, so that saved context suits both backends
            kernels.lines.keep_recent(ids, batch, recent_ids)
            return table.staged[:tokens]

        def find_rows() -> None:
            earlier = (earlier_rows(ids, batch, recent_ids, age, table.end_id) for age in range(1, table.length))
            rows.copy_(table.rows_for([each[:, 0].long() for each in (ids, *earlier)]))

        rows = batch.ids.new_empty(tokens, table.width // table.matrix.cols)
        kernels.in_torch(find_rows)
        kernels.lines.keep_recent(ids, batch, recent_ids)
        found = step.ranks.embed(table.matrix, table.own, table.period, rows.flatten(), step.sampled, 1.0).view(
            tokens, -1
        )
        narrow = torch.empty_like(found, dtype=torch.bfloat16)
        kernels.in_torch(lambda: narrow.copy_(found))
        return narrow

    def _add(self, batch: Batch, streams: Tensor, projected: Tensor, inputs: Tensor, recent: Tensor) -> None:
        keys, value = projected[:, :-1], projected[:, -1:]
        logits = self._normed(keys).mul_(self._normed(streams)).mul_(self._agreement).sum(-1, keepdim=True)
        gated = (logits.abs().clamp(min=1e-6).sqrt() * logits.sign()).sigmoid() * value
        streams += gated
        torch.mul(self._normed(gated), self._conv_norm, out=inputs.view_as(streams))
        del gated
        total = inputs * self._filters[0]
        for tap in range(1, len(self._filters)):
            total.addcmul_(earlier_rows(inputs, batch, recent, tap * self.table.length), self._filters[tap])
        streams += silu(total, inplace=True).view_as(streams)

    def _normed(self, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], eps=self._eps)

"""Qwen3.8-Flash-Next's per-layer embedding, which adds gated n-gram embeddings to each residual stream."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.kernels.ngrams.ops import Injection
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear
from stoker.layers.ngram_table import NgramTable
from stoker.state.layout import RecurrentSpec


class NgramEmbedding:
    def __init__(self, weights: Weights, module: str, config: Config, index: int) -> None:
        hidden, count, taps = config.hidden_size, config.hc_count, config.ple_conv_kernel_size
        self.table = NgramTable(weights, f"{module}.ple_embedding", config, index)
        rows = {f"{module}.key_proj": count * hidden, f"{module}.value_proj": hidden}
        self._project = Linear.load(weights, rows, self.table.width, role="plain")
        key, query, norm = (
            (weights.vector(f"{module}.norm_{name}.weight", count * hidden) + 1).view(count, hidden)
            for name in ("key", "query", "conv")
        )
        filters = weights.vector(f"{module}.conv1d.weight", count * hidden, 1, taps)[:, 0].T.flip(0).contiguous()
        self._injection = Injection(key * query * hidden**-0.5, norm, filters, self.table.length, config.rms_norm_eps)
        self._ring_tokens = max(1, (taps - 1) * self.table.length)
        # The recurrent state is two rings: recent token ids, and the convolution's recent inputs.
        self.state_specs = RecurrentSpec(self.table.length - 1), RecurrentSpec(self._ring_tokens * count * hidden)
        # Per token: the rows, the float32 projections and convolution inputs, and the reference's four temporaries.
        self.activation_bytes = 2 * self.table.width + 4 * (self._project.rows + count * hidden + 4 * hidden)

    def __call__(self, ctx: ForwardContext, streams: Tensor, state: Sequence[Any]) -> None:
        kernels, recent = ctx.kernels, state[1].unflatten(1, (self._ring_tokens, -1))
        found = self._look_up(ctx, state[0][..., None])
        projected = self._project(kernels, found).unflatten(1, (-1, streams.shape[2]))
        inputs = kernels.ngrams.inject(streams, projected, ctx.batch, recent, self._injection)
        ctx.advance(lambda batch: kernels.latent.keep_recent(inputs, batch, recent))

    def _look_up(self, ctx: ForwardContext, recent_ids: Tensor) -> Tensor:
        kernels, table = ctx.kernels, self.table
        ids, rows = kernels.ngrams.find_rows(ctx.batch, recent_ids, table.hashing)
        # Also for a table on disk, so that saved context suits both table backends.
        ctx.advance(lambda batch: kernels.latent.keep_recent(ids, batch, recent_ids))
        if table.staged is not None:
            return table.staged[: len(ids)]
        found = ctx.ranks.embed(table.matrix, table.own, table.period, rows.flatten(), 1.0)
        narrow = found.new_empty(len(ids), table.width, dtype=torch.bfloat16)
        kernels.in_torch(lambda: narrow.copy_(found.view_as(narrow)))
        return narrow

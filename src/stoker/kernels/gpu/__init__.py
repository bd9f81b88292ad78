"""The ops in Triton. Each module holds private kernels and their launchers; `interface.py` says what they compute."""

from functools import partial

from torch import Tensor

from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.hardware.device import Device
from stoker.kernels.gpu import (
    ahead,
    attention,
    batch,
    cache,
    checker,
    clock,
    copies,
    delta_net,
    hyper_connections,
    latent_attention,
    launch,
    mailbox,
    matmul,
    ngrams,
    norm_rope,
    pooling,
    rotary,
    routing,
    rows,
    scoring,
    selection,
    token_mix,
)
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.tables import MAX_GEMV_TOKENS, Choice, Table, Target, is_gemv

launch.settle_cache_keys()


class _LatentOps:
    store = staticmethod(norm_rope.store)
    norm_rope = staticmethod(norm_rope.norm_rope)
    pool = staticmethod(pooling.pool)
    keep_recent = staticmethod(pooling.keep_recent)
    select = staticmethod(selection.select)
    attend = staticmethod(latent_attention.attend)


class _HyperConnectionOps:
    blend = staticmethod(hyper_connections.blend)
    squeeze = staticmethod(hyper_connections.squeeze)
    gate = staticmethod(hyper_connections.gate)
    mix_token = staticmethod(token_mix.mix_token)
    update = staticmethod(hyper_connections.update)


class _NgramOps:
    find_rows = staticmethod(ngrams.find_rows)
    inject = staticmethod(ngrams.inject)


class GpuKernels:
    def __init__(self, device: Device) -> None:
        self.latent, self.hyper_connections, self.ngrams = _LatentOps(), _HyperConnectionOps(), _NgramOps()
        self.capture = device.capture
        self.compiling = partial(launch.compiling, device)
        self.address_of = lambda host: copies.address_of(host, device.torch)
        self.target = Target(device.name, has_tiles=True)
        self.tables: dict[ExpertLayout, Table] = {}
        self.check_table = partial(ahead.check_table, device)
        self.check = partial(checker.check, self, device)
        self.pick_tile: matmul.PickTile = matmul.keep_tile

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool
    ) -> None:
        matmul.linear(self.pick_tile, x, matrix, out, bias, scale, accumulate)

    def stacked_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        matmul.stacked_linear(self.pick_tile, x, stack, out)

    def gated(
        self, x: Tensor, gate: Matrix, up: Matrix, logits: Tensor | None, activation: Activation = Activation()
    ) -> Tensor:
        return matmul.gated(self.pick_tile, x, gate, up, logits, activation)

    def group_routes(self, routes: Tensor, layout: ExpertLayout, experts: int) -> Tensor | None:
        """Returns None if this many tokens take the GEMV, which needs no groups."""
        chosen = self._chosen(layout, len(routes))
        takes_gemv = is_gemv(chosen) if chosen else len(routes) <= MAX_GEMV_TOKENS
        return None if takes_gemv else routing.group_routes(routes, experts)

    def experts(self, routed: Routed, layout: ExpertLayout, slots: Slots, groups: Tensor | None, out: Tensor) -> None:
        matmul.experts(routed, layout, slots, groups, out, self._chosen(layout, len(out)), self.pick_tile)

    def _chosen(self, layout: ExpertLayout, tokens: int) -> Choice | None:
        return self.tables[layout].at(tokens) if self.tables and layout in self.tables else None

    in_torch = staticmethod(launch.in_torch)
    resolve_batch = staticmethod(batch.resolve_batch)
    embed = staticmethod(rows.embed)
    rms_norm = staticmethod(rows.rms_norm)
    add_normed = staticmethod(rows.add_normed)
    rope_store = staticmethod(rotary.rope_store)
    attention = staticmethod(attention.attention)
    delta_net = staticmethod(delta_net.delta_net)
    route = staticmethod(routing.route)
    route_scored = staticmethod(scoring.route_scored)
    combine = staticmethod(routing.combine)
    assign = staticmethod(cache.assign)
    fetch = staticmethod(copies.fetch)
    promote = staticmethod(copies.promote)
    gather = staticmethod(copies.gather)
    scatter = staticmethod(copies.scatter)
    add_clock = staticmethod(clock.add_clock)
    post = staticmethod(mailbox.post)
    await_answer = staticmethod(mailbox.await_answer)

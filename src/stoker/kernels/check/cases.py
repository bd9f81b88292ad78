"""Lists each op's case by the op's name in `Kernels`. Only `add_clock`, which feeds statistics, has no case."""

from collections.abc import Callable

from stoker.kernels.check import attention, matmuls, recurrent, routing, rows, transfers

CASES: dict[str, Callable[..., None]] = {
    "resolve_batch": rows.resolve_batch,
    "embed": rows.embed,
    "rms_norm": rows.rms_norm,
    "add_normed": rows.add_normed,
    "linear": matmuls.linear,
    "stacked_linear": matmuls.stacked_linear,
    "gated": matmuls.gated,
    "experts": matmuls.experts,
    "rope_store": attention.rope_store,
    "attention": attention.attention,
    "delta_net": recurrent.delta_net,
    "route": routing.route,
    "route_scored": routing.route_scored,
    "group_routes": routing.group_routes,
    "combine": routing.combine,
    "assign": transfers.assign,
    "fetch": transfers.fetch,
    "promote": transfers.promote,
    "gather": transfers.gather,
    "scatter": transfers.scatter,
    "post": transfers.post,
    "await_answer": transfers.await_answer,
    "latent.norm_rope": attention.norm_rope,
    "latent.store": attention.store,
    "latent.select": attention.select,
    "latent.attend": attention.attend,
    "latent.pool": recurrent.pool,
    "latent.keep_recent": recurrent.keep_recent,
    "hyper_connections.blend": rows.blend,
    "hyper_connections.squeeze": rows.squeeze,
    "hyper_connections.gate": rows.gate,
    "hyper_connections.mix_token": rows.mix_token,
    "hyper_connections.update": rows.update,
    "ngrams.find_rows": recurrent.find_rows,
    "ngrams.inject": recurrent.inject,
}

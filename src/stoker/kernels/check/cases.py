"""Each op's case, by the op's name in `Kernels`. Only the clock that statistics read has no reference."""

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
    "lines.turn": attention.turn,
    "lines.store": attention.store,
    "lines.select": attention.select,
    "lines.attend": attention.attend,
    "lines.pool": recurrent.pool,
    "lines.keep_recent": recurrent.keep_recent,
    "streams.blend": rows.blend,
    "streams.squeeze": rows.squeeze,
    "streams.gate": rows.gate,
    "streams.mix_token": rows.mix_token,
    "streams.update": rows.update,
    "ngrams.find_rows": recurrent.find_rows,
    "ngrams.take_in": recurrent.take_in,
}

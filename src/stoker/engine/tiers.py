"""Builds the tiers that the plan and the options ask for."""

from collections.abc import Callable

from stoker.checkpoint.digest import model_identity
from stoker.checkpoint.locate import Location
from stoker.engine.options import Options
from stoker.engine.planned import Plan
from stoker.engine.ranks.meeting import Seat
from stoker.state.offload.codec import Codec, fingerprint
from stoker.state.offload.faults import Faults
from stoker.state.offload.stores.base import Store
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.offload.tiers import Tiers
from stoker.state.profile import Profile


def make_tiers(
    options: Options,
    plan: Plan,
    outer: Store | None,
    location: Location,
    profile: Profile,
    seat: Seat,
    tiers_of: Callable[..., Tiers],
) -> Tiers | None:
    """No other model sees this process's memory, so only an outer store needs the weights to be read for a digest."""
    host, shard = MemoryStore(plan.kv_host_bytes) if plan.kv_host_bytes else None, seat.shard
    if not host and not outer:
        return None
    own = model_identity(location, options.random_weights, options.random_format) if outer and not shard.rank else None
    tiers = tiers_of(Codec(fingerprint(seat.gather(own)[0], profile, shard.rank, shard.ranks)), host, outer, Faults())
    if tiers.outer:
        tiers.outer.has(["probe"])  # one that is gone is reported now
    return tiers

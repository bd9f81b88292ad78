"""Sizes the expert cache in RAM, for plans whose experts stay on disk."""

from bisect import bisect_right
from dataclasses import replace

from stoker.experts.disk.bank import ram_cache_bytes
from stoker.experts.disk.reads import reading_bytes
from stoker.experts.host import staging_tokens
from stoker.experts.slots import slot_classes
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes

_RAM_CACHE = "expert cache"
# The share of the budget that is left free, because the process's own memory is an estimate and reads pass through the
# page cache.
_HEADROOM = 1 / 20


def ram_classes(sizes: ModelSizes, slots: int = 0) -> dict[int, int]:
    """Returns the number of slots of each size.

    Every layer gets at least 2 * top_k: one token's experts on their way to the device, and as many for the CPU.
    """
    fewest = 2 * sizes.top_k
    return slot_classes(sizes.record_bytes, max(slots, fewest), fewest)


def with_largest_cache(sizes: ModelSizes, plan: Plan) -> Plan:
    """Returns the plan with a RAM cache that takes what is left of the host's memory."""
    host, more = plan.host, range(plan.ram_slots + 1, sizes.experts + 1)
    nbytes = host.parts[_RAM_CACHE] + host.spare_bytes - int(_HEADROOM * host.limit_bytes)
    slots = plan.ram_slots + bisect_right(more, nbytes, key=lambda count: ram_cache_bytes(ram_classes(sizes, count)))
    classes = ram_classes(sizes, slots)
    return replace(
        plan, host=replace(host, parts={**host.parts, _RAM_CACHE: ram_cache_bytes(classes)}), ram_classes=classes
    )


def host_parts(sizes: ModelSizes, posted_tokens: int, cpu_threads: int) -> dict[str, int]:
    """Returns what takes the expert bank's place in RAM, with the smallest cache.

    `posted_tokens` is the most tokens that the CPU runs at once.
    """
    return {
        _RAM_CACHE: ram_cache_bytes(ram_classes(sizes)),
        "disk reads": reading_bytes(cpu_threads, max(sizes.record_bytes)),
        "mailbox": sizes.mailbox_bytes(max(posted_tokens, staging_tokens(sizes.experts_per_layer, sizes.top_k))),
    }

"""What a plan puts in RAM when the experts stay on disk."""

from bisect import bisect_right

from stoker.engine.budget import Budget
from stoker.engine.sizes import ModelSizes
from stoker.experts.disk import staging_tokens
from stoker.experts.disk_bank import ram_cache_bytes
from stoker.experts.disk_reads import reading_bytes
from stoker.experts.slots import slot_classes

RAM_CACHE = "expert cache"
_HEADROOM = 1 / 20  # of the budget: the process's own memory is an estimate, and reads pass through the file cache


def ram_classes(sizes: ModelSizes, slots: int) -> dict[int, int]:
    return slot_classes(sizes.record_bytes, slots, fewest_slots(sizes))


def fewest_slots(sizes: ModelSizes) -> int:
    """One token's experts on their way to the device, and as many for the CPU."""
    return 2 * sizes.top_k


def most_slots(sizes: ModelSizes, host: Budget) -> int:
    """`host` is a budget that holds the fewest."""
    nbytes = host.parts[RAM_CACHE] + host.spare_bytes - int(_HEADROOM * host.limit_bytes)
    more = range(fewest_slots(sizes) + 1, sizes.experts + 1)
    return fewest_slots(sizes) + bisect_right(more, nbytes, key=lambda n: ram_cache_bytes(ram_classes(sizes, n)))


def host_parts(sizes: ModelSizes, posted_tokens: int, cpu_threads: int) -> dict[str, int]:
    """In the bank's place, with the fewest slots. `posted_tokens` are the most that the CPU runs at once."""
    return {
        RAM_CACHE: ram_cache_bytes(ram_classes(sizes, fewest_slots(sizes))),
        "disk reads": reading_bytes(cpu_threads, max(sizes.record_bytes)),
        "mailbox": sizes.mailbox_bytes(max(posted_tokens, staging_tokens(sizes.experts_per_layer, sizes.top_k))),
    }

"""The sizes of the cache's slots, for records whose size varies by layer.

Slots are numbered from the largest to the smallest, and a layer uses all that can hold its records. So small records
may borrow large slots, and the slots that a layer can use are always a prefix of the list.
"""

from collections import Counter
from collections.abc import Mapping, Sequence


def slot_classes(record_bytes: Sequence[int], slots: int, top_k: int) -> dict[int, int]:
    """Maps each slot size to a count, in proportion to the layers of that size. Every layer gets at least `top_k`."""
    classes, layers, placed = {}, 0, 0
    for size, count in sorted(Counter(record_bytes).items(), reverse=True):
        layers += count
        end = min(slots, max(top_k, -(-slots * layers // len(record_bytes))))
        classes[size], placed = end - placed, end
    return classes


def fitting_slots(classes: Mapping[int, int], record_bytes: int) -> int:
    return sum(count for size, count in classes.items() if size >= record_bytes)

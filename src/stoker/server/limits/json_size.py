"""Counts a body's JSON values before it is parsed.

Parsing is one call that holds the GIL, and it makes an object of every value, even in a field that is then ignored.
"""

import numpy as np

from stoker.chat.cancellation import stop_if_cancelled
from stoker.server.errors import RequestError

MAX_VALUES = 1_200_000  # a prompt of a million token ids passes
MAX_STRUCTURE = 400_000  # arrays, objects and keys, which cost several times what a number does
MAX_DIGITS = 8_000_000  # of all numbers, since a long integer is slow to parse
_SLICE_BYTES = 2**18
_NAME_BYTES = 80


def check_values(body: bytes) -> None:
    if len(body) <= 2 * MAX_STRUCTURE:  # too short to exceed any of the limits
        return
    remaining = {
        f"{MAX_VALUES:,} JSON values": MAX_VALUES,
        f"{MAX_STRUCTURE:,} JSON arrays, objects and keys": MAX_STRUCTURE,
        f"{MAX_DIGITS:,} digits in JSON numbers": MAX_DIGITS,
    }
    depth, field_ends = 0, np.zeros(1, np.int64)
    in_string = is_escaped = False
    for start in range(0, len(body), _SLICE_BYTES):
        stop_if_cancelled()
        text = body[start : start + _SLICE_BYTES]
        # Escapes are blanked out, so that each quote that remains opens or closes a string.
        text = b" " + text[1:] if is_escaped else text
        if b"\\" in text:  # an image has none, and this search is far quicker than `replace`
            text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        is_escaped = text.endswith(b"\\")
        if in_string and b'"' not in text:
            continue
        codes = np.frombuffer(text, np.uint8)
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        codes = codes * ~quoted
        opens, closes = (codes == ord("[")) | (codes == ord("{")), (codes == ord("]")) | (codes == ord("}"))
        colons, commas = codes == ord(":"), codes == ord(",")
        digits = (codes >= ord("0")) & (codes <= ord("9"))
        depths = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        in_string, depth = bool(quoted[-1]), int(depths[-1])
        field_ends = np.append(field_ends[-1], start + np.flatnonzero(colons & (depths == 1)))
        for limit, matches in zip(remaining, (opens | commas, opens | colons, digits), strict=True):
            offsets = start + np.flatnonzero(matches)
            if len(offsets) > remaining[limit]:
                raise _refusal(limit, body, int(field_ends[field_ends <= offsets[remaining[limit]]][-1]))
            remaining[limit] -= len(offsets)


def _refusal(limit: str, body: bytes, field_end: int) -> RequestError:
    """Returns the error that names a top-level field. `field_end` is the offset of the colon after its name."""
    name = body[max(0, field_end - _NAME_BYTES) : field_end].rpartition(b'"')[0].rpartition(b'"')[2]
    field = name.decode(errors="replace")
    return RequestError(f"With {field or 'its fields'}, the request is over the limit of {limit}.", param=field or None)

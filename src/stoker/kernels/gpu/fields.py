"""Reads one field (the codes, signs, scales or offsets) of a tile of quantised weights.

A thread takes a chunk of a row, and loads that chunk's part of every plane itself. Entries then only have to be
unpacked within the thread, and nothing passes between threads.
"""

import triton
import triton.language as tl

from stoker.formats.field import Kind

INT, TABLE, E2M1, E4M3, E8M0, BF16, F16, F32 = (
    tl.constexpr(int(Kind[name])) for name in ("INT", "TABLE", "E2M1", "E4M3", "E8M0", "BF16", "F16", "F32")
)


@triton.constexpr_function
def constant(value: object) -> object:
    """Marks an attribute of a constexpr as a constexpr. The compiler accepts it as an argument only then."""
    return value


@triton.constexpr_function
def _log2(value: int) -> int:
    return value.bit_length() - 1


@triton.constexpr_function
def _element_type(kind: int, bits: int) -> tl.dtype:
    floats = {BF16.value: tl.bfloat16, F16.value: tl.float16, F32.value: tl.float32}
    return floats.get(kind) or {8: tl.uint8, 16: tl.uint16, 32: tl.int32}[bits]


@triton.jit
def in_runs(first: tl.tensor, second: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Adds two offsets, with hints that make a load give each thread RUN adjacent elements of the last dimension.

    Triton starts with the most contiguous dimension, hence the 2; the alignment keeps it from loading pairs. The sum is
    taken here because a hint on an argument is lost.
    """
    return tl.max_contiguous(tl.multiple_of(first + second, [1, RUN]), [1, max(2, RUN)])


@triton.jit
def _load(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, FIELD: tl.constexpr,
    PART: tl.constexpr, BITS: tl.constexpr, COUNT: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads COUNT elements of BITS bits per chunk from one of the field's planes, with zeros past the last column."""
    COVERS: tl.constexpr = FIELD.cols * BITS // FIELD.parts[PART]
    WIDTH: tl.constexpr = (VIEW.slice_cols + COVERS - 1) // COVERS
    STEP: tl.constexpr = VIEW.slice_bytes * 8 // BITS
    cols = first_col + tl.arange(0, BLOCK_K // VIEW.chunk * COUNT)[None, :] * (VIEW.chunk // COUNT)
    if VIEW.slice_cols < VIEW.cols:
        down = rows // FIELD.rows * WIDTH
        across = cols // VIEW.slice_cols * STEP + cols % VIEW.slice_cols // COVERS
    else:
        down = rows // VIEW.slice_rows * STEP + rows % VIEW.slice_rows // FIELD.rows * WIDTH
        across = cols // COVERS
    at = in_runs(down[:, None], across, COUNT if WIDTH % COUNT == 0 else 1)
    plane = (data + FIELD.starts[PART]).to(tl.pointer_type(_element_type(FIELD.kind, BITS)))
    if VIEW.cols % BLOCK_K == 0:
        elements = tl.load(plane + at)
    else:
        inside = cols < VIEW.cols
        if VIEW.cols % VIEW.chunk == 0:
            inside = tl.max_constancy(inside, [1, COUNT])
        elements = tl.load(plane + at, inside, 0)
    return elements


@triton.jit
def spread(words: tl.tensor, WORD_BITS: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Unpacks each word into its entries, side by side. The bits above an entry are not cleared."""
    for level in tl.static_range(_log2(WORD_BITS // BITS)):
        words = tl.interleave(words, words >> (WORD_BITS >> (level + 1)))
    return words


@triton.jit
def repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(_log2(TIMES)):
        values = tl.interleave(values, values)
    return values


@triton.jit
def field_words(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, FIELD: tl.constexpr, PART: tl.constexpr, BLOCK_K: tl.constexpr, MOST_BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads one of the field's planes, cut into words of up to MOST_BITS. The bits above a word are not cleared."""
    BITS: tl.constexpr = FIELD.parts[PART]
    CHUNK_BITS: tl.constexpr = max(1, VIEW.chunk // FIELD.cols) * BITS
    WORD_BITS: tl.constexpr = min(32, CHUNK_BITS)
    words = _load(data, rows, first_col, VIEW, FIELD, PART, max(8, WORD_BITS), CHUNK_BITS // WORD_BITS, BLOCK_K)
    words = words.to(tl.int32)
    if CHUNK_BITS < 8:
        cols = first_col + tl.arange(0, BLOCK_K // VIEW.chunk)[None, :] * VIEW.chunk
        words >>= cols // FIELD.cols * BITS % 8
    return spread(words, WORD_BITS, min(WORD_BITS, MOST_BITS))


@triton.jit
def _part(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, FIELD: tl.constexpr, PART: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BITS: tl.constexpr = FIELD.parts[PART]
    return field_words(data, rows, first_col, VIEW, FIELD, PART, BLOCK_K, BITS) & ((1 << BITS) - 1)


@triton.jit
def integer_plane(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, PART: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns one plane of integer codes as floats, and for each column the factor that makes up for its bits' place.

    A GPU converts and shifts integers far more slowly than it multiplies. So a code is only masked, where it lies in
    its 16 bits, and read as a subnormal float.
    """
    BITS: tl.constexpr = VIEW.codes.parts[PART]
    BELOW: tl.constexpr = VIEW.codes.parts[0] * PART  # codes have two planes at most
    halves = field_words(data, rows, first_col, VIEW, constant(VIEW.codes), PART, BLOCK_K, 16)
    shifts = tl.arange(0, BLOCK_K) % (16 // BITS) * BITS
    codes = repeat(halves, 16 // BITS) & ((1 << BITS) - 1) << shifts[None, :]
    return as_float(codes), as_float((127 + BELOW - shifts) << 23)


@triton.jit
def entries(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, FIELD: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the field's raw entries as [rows, entries]. An entry that covers several chunks is repeated for each."""
    if FIELD.kind >= BF16:
        found = _load(data, rows, first_col, VIEW, FIELD, 0, FIELD.bits, max(1, VIEW.chunk // FIELD.cols), BLOCK_K)
    else:
        found = _part(data, rows, first_col, VIEW, FIELD, len(FIELD.parts) - 1, BLOCK_K)
        for part in tl.static_range(len(FIELD.parts) - 2, -1, -1):
            found = found << FIELD.parts[part] | _part(data, rows, first_col, VIEW, FIELD, part, BLOCK_K)
    return found


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def values(found: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Converts raw entries to float32, with E2M1 and E4M3 in the units of `views.py`. The shifts run on any GPU."""
    if FIELD.kind == INT:  # a GPU converts integers to floats far more slowly than it adds
        result = as_float(found | 0x4B000000) - (2.0**23 + FIELD.zero // 1)
        if FIELD.step != 1 or FIELD.zero % 1 != 0:
            result = (result - FIELD.zero % 1) * FIELD.step
    elif FIELD.kind == E2M1:
        result = as_float(found << 28 >> 6 & -0x7E400000)
    elif FIELD.kind == E4M3:
        result = as_float(found << 24 >> 4 & -0x78100000)
    elif FIELD.kind == E8M0:
        result = as_float(found << 23)
    else:
        result = found.to(tl.float32)
    return result

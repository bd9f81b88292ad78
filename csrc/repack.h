// The one step of loading that is too slow in NumPy. stoker/checkpoint/bits.py has the others.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

// In each run of `stride` bytes, byte j holds entries j, j + stride, and so on. This puts them in natural order.
void unstride(uint8_t* data, size_t bytes, int bits, int stride);

}  // namespace stoker

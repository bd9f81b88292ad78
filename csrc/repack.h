// Applies one rearrangement of bits to every block of a tensor. stoker/checkpoint/repacker.py makes the tables.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

constexpr int kRepackLanes = 16;

// Some bits of byte `from` of a block, shifted left (or right, if negative) into byte `to` of the result.
struct BitMove {
  int32_t to, from, shift, mask;
};

// The next `width` bytes of each block's result go to `data`, which has room for kRepackLanes more blocks and bytes.
struct RepackedPlane {
  uint8_t* data;
  int64_t width;
};

// Each block's result starts as `flips`, and the moves are XORed into it. A block has at least kRepackLanes bytes.
void repack(const uint8_t* blocks, int64_t count, int block_bytes, const uint8_t* flips, const BitMove* moves,
            int move_count, const RepackedPlane* planes, int plane_count);

}  // namespace stoker

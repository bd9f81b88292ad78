// AMX's eight tile registers, each as 16 rows of 64 bytes. GCC's intrinsics take only literal register numbers, and
// do not tell the compiler that a load reads memory.
#pragma once

#include "../planes.h"

namespace stoker {
namespace {

constexpr int kTileSide = 16;  // weight rows in a tile, or tokens
constexpr int kTileCols = 32;

struct Tile {
  U32 rows[kTileSide];
};

// The tile registers may be used while this object lives. Other libraries on the thread configure them differently.
struct TileRegisters {
  TileRegisters() {
    alignas(64) static constexpr struct {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } kShapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~TileRegisters() { asm volatile("tilerelease"); }
};

template <int kTo>
STOKER_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
}

template <int kTo>
STOKER_INLINE void load_tile(const Tile& from) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(kTo), "r"(&from), "r"(sizeof(U32)), "m"(from));
}

// Loads a tile without keeping it in L1.
template <int kTo>
STOKER_INLINE void stream_tile(const Tile& from) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" ::"i"(kTo), "r"(&from), "r"(sizeof(U32)), "m"(from));
}

template <int kFrom>
STOKER_INLINE void store_tile(Tile& to) {
  asm volatile("tilestored %%tmm%c1, (%2,%3,1)" : "=m"(to) : "i"(kFrom), "r"(&to), "r"(sizeof(U32)));
}

// In float32, sums[r][t] += the sum over pairs p of BF16 of weights[r][p] · inputs[p][t].
template <int kSums, int kWeights, int kInputs>
STOKER_INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kWeights), "i"(kInputs));
}

}  // namespace
}  // namespace stoker

// Converts a format's fields to the FlatFormat that the kernels read, and refuses a format that they cannot read.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "matmul.h"

namespace stoker {
namespace {

void require(bool readable) {
  if (!readable) throw std::invalid_argument("No CPU kernel reads this format");
}

int shift_of(int power_of_two) {
  require(power_of_two > 0 && (power_of_two & (power_of_two - 1)) == 0);
  return __builtin_ctz(power_of_two);
}

// Field.planes in stoker/formats/field.py.
FlatField add_planes(FlatFormat& format, const Field& field) {
  const FlatField flat{
      {field.bits, shift_of(field.rows), shift_of(field.cols)}, field.kind, field.zero, field.step, format.plane_count};
  for (int part = 32; part; part /= 2) {
    if (!(field.bits & part)) continue;
    require(format.plane_count < kMaxPlanes);
    format.planes[format.plane_count++] = {part, flat.row_shift, flat.col_shift};
  }
  return flat;
}

bool is_readable_integer(int bits) { return bits == 1 || bits == 3 || bits == 4 || bits == 6 || bits == 8; }

void add_factor(FlatFormat& format, Factor& factor, const std::vector<Field>& fields) {
  for (const Field& field : fields) {
    const FlatField flat = add_planes(format, field);
    if (flat.col_shift == kAllShift) {
      require(flat.kind == Kind::kF32 && !format.row_scale.bits);
      format.row_scale = flat;
      continue;
    }
    require(flat.kind == Kind::kInt ? is_readable_integer(flat.bits) : flat.kind >= Kind::kE4m3);
    require(field.cols >= 16 && (field.rows == 1 || field.rows >= 16) && !factor.coarse.bits);
    if (factor.fine.bits) require(flat.col_shift > factor.fine.col_shift && flat.row_shift == factor.fine.row_shift);
    (factor.fine.bits ? factor.coarse : factor.fine) = flat;
  }
  require(factor.fine.bits % 8 == 0 || factor.fine.bits == 1 || factor.coarse.bits);
}

void scale_levels(FlatFormat& format) {
  const Kind kind = format.scales.fine.kind;
  const int group_shift = format.scales.fine.col_shift;
  format.has_scaled_levels = !format.scales.coarse.bits && !format.offsets.fine.bits && !format.scales.fine.row_shift &&
                             ((kind == Kind::kE4m3 && group_shift == 4) || (kind == Kind::kE8m0 && group_shift == 5));
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const float e4m3 = to_float(f16((byte & 0x80) << 8 | (byte & 0x7f) << 7)) * 256;
    const float scale = kind == Kind::kE4m3 ? e4m3 : bit_cast<float>(byte << 23);
    for (int n = 0; n < 16; ++n) format.scaled_levels[byte][n] = to_bf16(format.levels[n] * format.unit * scale);
  }
}

Codes nibble_codes(FlatFormat& format, const Field& codes) {
  constexpr int8_t kTwiceE2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  for (int n = 0; n < 16; ++n)
    format.levels[n] = codes.kind == Kind::kE2m1    ? kTwiceE2m1[n]
                       : codes.kind == Kind::kTable ? codes.table.at(n)
                                                    : n - format.zero;
  if (codes.kind == Kind::kE2m1) {
    format.unit = 0.5f;
    scale_levels(format);
  }
  return codes.kind == Kind::kInt && format.zero == 0 ? Codes::kPlainNibbles : Codes::kNibbles;
}

// Returns a nibble for one of three sizes, such that flipping its bit number `bit` negates it. A nibble is negative if
// it has an odd number of bits set. The table gives each size, for every bit, two nibbles that differ in only that bit.
int signed_nibble(FlatFormat& format, int size_index, int8_t size, int bit) {
  constexpr int kSizeIndices[16] = {0, 0, 0, 1, 0, 1, 2, 1, 0, 2, 1, 1, 2, 2, 2, 2};
  require(size_index < 3);
  int nibble = 0;
  while (__builtin_parity(nibble) || kSizeIndices[nibble] != size_index ||
         kSizeIndices[nibble ^ 1 << bit] != size_index)
    ++nibble;
  format.levels[nibble] = size;
  format.levels[nibble ^ 1 << bit] = -size;
  return nibble;
}

void fill_grid(FlatFormat& format, const Field& codes, bool has_signs) {
  std::vector<int8_t> values;
  for (int i = 0; i < codes.cols << codes.bits; ++i) {
    const int8_t value = codes.table.at(i);
    const int index = std::find(values.begin(), values.end(), value) - values.begin(), col = i % codes.cols;
    require(index < 16);
    if (index == int(values.size())) values.push_back(value);
    uint32_t entry = uint8_t(value);
    if (codes.cols == 8 && has_signs)
      entry = signed_nibble(format, index, value, col % 4);
    else if (codes.cols == 8)
      format.levels[entry = index] = value;
    format.grid[i / codes.cols] |= entry << (col % 4 * 8 + col / 4 * 4);
  }
}

void fill_pair_grid(FlatFormat& format, const Field& codes) {
  std::vector<int> sizes(codes.table.begin(), codes.table.end());
  std::sort(sizes.begin(), sizes.end());
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  require(sizes.size() == 8 && sizes.front() >= 0);
  format.zero = sizes.back();
  for (int i = 0; i < 4 << codes.bits; ++i) {
    const int index = std::find(sizes.begin(), sizes.end(), codes.table.at(i)) - sizes.begin();
    format.pair_grid[i / 2 % 2][i / 4] |= index << i % 2 * 5;
  }
  for (int bits = 0; bits < 64; ++bits) {
    format.pair_levels[0][bits] = format.zero + (bits & 8 ? -1 : 1) * sizes[bits & 7];
    format.pair_levels[1][bits] = format.zero + (bits & 4 ? -1 : 1) * sizes[bits >> 3];
  }
}

Codes grid_codes(FlatFormat& format, const Field& codes, int sign_bits) {
  // These are the arguments of Grid in isa/decoders.h.
  constexpr struct {
    Codes codes;
    int bits, cols, sign_bits, group;
  } kGrids[] = {{Codes::kIq3S, 9, 4, 8, 32},  {Codes::kIq3Xxs, 8, 4, 7, 32}, {Codes::kIq2S, 10, 8, 8, 16},
                {Codes::kIq2Xs, 9, 8, 7, 16}, {Codes::kIq2Xxs, 8, 8, 7, 32}, {Codes::kIq1S, 11, 8, 0, 32},
                {Codes::kIq1M, 12, 8, 0, 16}};
  const auto* grid = std::find_if(std::begin(kGrids), std::end(kGrids), [&](const auto& each) {
    return each.bits == codes.bits && each.cols == codes.cols && each.sign_bits == sign_bits &&
           each.group == 1 << format.scales.fine.col_shift;
  });
  require(grid != std::end(kGrids) && format.scales.coarse.col_shift == 8 && !format.scales.fine.row_shift);
  fill_grid(format, codes, sign_bits);
  if (codes.cols == 4) fill_pair_grid(format, codes);
  return grid->codes;
}

Codes codes_of(FlatFormat& format, const Field& codes, int sign_bits) {
  const bool scaled = format.scales.fine.bits;
  if (sign_bits || codes.cols > 1) {
    require(scaled && codes.kind == Kind::kTable);
    return grid_codes(format, codes, sign_bits);
  }
  if (codes.kind == Kind::kE4m3) {
    format.unit = 256;
    require(!format.offsets.fine.bits && (!scaled || format.scales.fine.col_shift >= 6));
    return scaled ? Codes::kScaledE4m3 : Codes::kE4m3;
  }
  require(scaled == (codes.kind < Kind::kBf16));
  if (!scaled) return codes.kind == Kind::kBf16 ? Codes::kBf16 : codes.kind == Kind::kF16 ? Codes::kF16 : Codes::kF32;
  if (codes.bits == 4) return nibble_codes(format, codes);
  require(codes.kind == Kind::kInt);
  if (codes.bits == 8 && codes.zero == 128) return Codes::kInt8;
  if (codes.bits == 2 || codes.bits == 3) return codes.bits == 2 ? Codes::kInt2 : Codes::kInt3;
  require(codes.bits == 5 || codes.bits == 6);
  return codes.bits == 5 ? Codes::kInt5 : Codes::kInt6;
}

FlatFormat flatten(const Field& codes, int sign_bits, const std::vector<Field>& scales,
                   const std::vector<Field>& offsets, bool zero_point, bool ordered) {
  FlatFormat format{};
  format.unit = codes.step;
  format.zero = int(codes.zero);
  format.zero_point = zero_point;
  format.ordered = ordered;
  add_planes(format, codes);
  add_planes(format, {int(Kind::kSigns), sign_bits, 8, 1, 0, 1, {}});
  add_factor(format, format.scales, scales);
  add_factor(format, format.offsets, offsets);
  if (ordered) add_planes(format, {int(Kind::kInt), 16, 1, 1 << kAllShift, 0, 1, {}});
  const FlatField &scale = format.scales.fine, &offset = format.offsets.fine;
  if (offset.bits) require(offset.col_shift == scale.col_shift && offset.row_shift == scale.row_shift);
  format.codes = codes_of(format, codes, sign_bits);
  return format;
}

}  // namespace
}  // namespace stoker

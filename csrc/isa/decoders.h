// Chooses the decoder type for a format.
#pragma once

#include "format_float.h"
#include "format_grid.h"
#if STOKER_LANES >= 8
#include "format_bytes.h"
#endif

namespace stoker {
namespace {

template <class T>
struct Type {
  using Is = T;
};

// The decoder that takes another's place for a few tokens.
template <class Decoder>
struct ForFew : Type<Decoder> {};

#if STOKER_LANES == 16
template <int kBits, int kSignBits>
struct ForFew<IntegerCodes<Grid<kBits, 4, kSignBits, 32>>> : Type<Iq3Bytes<kBits, kSignBits>> {};
#endif

// Returns body(Type<Decoder>).
template <class Body>
auto with_decoder(const Matrix& matrix, const Body& body) {
  switch (matrix.format->codes) {
    case Codes::kBf16:
      return body(Type<Bf16Codes>{});
    case Codes::kF16:
      return body(Type<F16Codes>{});
    case Codes::kF32:
      return body(Type<F32Codes>{});
    case Codes::kE4m3:
      return body(Type<E4m3Codes<false>>{});
    case Codes::kScaledE4m3:
      return body(Type<E4m3Codes<true>>{});
    case Codes::kNibbles:
      return body(Type<IntegerCodes<Nibbles>>{});
    case Codes::kPlainNibbles:
      return body(Type<IntegerCodes<PlainNibbles>>{});
    case Codes::kInt2:
      return body(Type<IntegerCodes<Integers<2, 0>>>{});
    case Codes::kInt3:
      return body(Type<IntegerCodes<Integers<2, 1>>>{});
    case Codes::kInt5:
      return body(Type<IntegerCodes<Integers<4, 1>>>{});
    case Codes::kInt6:
      return body(Type<IntegerCodes<Integers<4, 2>>>{});
    case Codes::kInt8:
      return body(Type<IntegerCodes<CentredBytes>>{});
    case Codes::kIq3S:
      return body(Type<IntegerCodes<Grid<9, 4, 8, 32>>>{});
    case Codes::kIq3Xxs:
      return body(Type<IntegerCodes<Grid<8, 4, 7, 32>>>{});
    case Codes::kIq2S:
      return body(Type<IntegerCodes<Grid<10, 8, 8, 16>>>{});
    case Codes::kIq2Xs:
      return body(Type<IntegerCodes<Grid<9, 8, 7, 16>>>{});
    case Codes::kIq2Xxs:
      return body(Type<IntegerCodes<Grid<8, 8, 7, 32>>>{});
    case Codes::kIq1S:
      return body(Type<IntegerCodes<Grid<11, 8, 0, 32>>>{});
    case Codes::kIq1M:
      return body(Type<IntegerCodes<Grid<12, 8, 0, 16>>>{});
  }
  __builtin_unreachable();
}

// Calls body(Type<Decoder>) with the fastest decoder for the loops over a few tokens.
template <class Body>
void with_decoder_for_few(const Matrix& matrix, const Body& body) {
#if STOKER_LANES >= 8
  if (Int2Bytes::suits(matrix)) return body(Type<Int2Bytes>{});
#endif
  with_decoder(matrix, [&](auto type) { body(ForFew<typename decltype(type)::Is>{}); });
}

}  // namespace
}  // namespace stoker

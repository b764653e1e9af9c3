// AVX2, whose byte products add up in 16 bits.
#pragma once

#include <array>

#include "simd_256.h"

namespace ferrule {

constexpr int kDotTokens = 4;  // Tokens in a register tile, against Dot::kVectors of weights.

// Sums (code - centre) * activation over one group, in two 16-bit halves for each lane.
//
// Widening once a group, not once a product, halves the multiplies. It is exact: a pair of products
// of codes below 64 cannot saturate; the seed takes the centre off up front; and although the
// running sum may wrap, the final one is at most 16 * 16 * 127 (or 8 * 32 * 127) in magnitude.
struct NarrowDot {
  using Codes = Ints;
  static constexpr int kVectors = 2;

  // A tier takes the centre off in one of these two. `low` is the sum of the activations in bytes 0
  // and 1 of each 4, and `high` that of the rest.
  static INLINE Codes prepare(Ints bytes, int /*centre*/) { return bytes; }
  static INLINE int32_t seed(int centre, int32_t low, int32_t high) {
    return uint16_t(-centre * low) | uint32_t(-centre * high) << 16;
  }

  INLINE void start(Ints seeds) { sums = __m256i(seeds); }

  // As intrinsics, GCC reorders these and then spills, which costs a quarter of prefill's speed.
  INLINE void add(Codes codes, Ints activations) {
    __m256i pairs;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                 : "+x"(sums), "=x"(pairs)
                 : "x"(codes), "x"(activations));
  }

  INLINE Ints total(int16_t factor = 1) const {
    return Ints(_mm256_madd_epi16(sums, _mm256_set1_epi16(factor)));
  }

  __m256i sums;
};

// A full byte would saturate, so it is multiplied as two nibbles. That takes two multiplies for
// 32 products, where moving the sign onto the activations takes two and a vpsignb.
struct WideDot {
  struct Codes {
    Ints low, high;
  };
  static constexpr int kVectors = 1;

  static INLINE Codes prepare(Ints bytes, int) {
    return {bytes & 0x0F0F0F0F, Ints(Unsigned(bytes) >> 4) & 0x0F0F0F0F};
  }
  // The same of a codebook's entries, from a table for each nibble.
  template <const std::array<uint8_t, 16>& Book>
  static INLINE Codes looked_up(Ints indices) {
    static constexpr auto kNibbles = [] {
      std::array<uint8_t, 32> both;
      for (int i = 0; i < 16; ++i) both[i] = Book[i] & 15, both[16 + i] = Book[i] >> 4;
      return both;
    }();
    return {look_up(kNibbles.data(), indices), look_up(kNibbles.data() + 16, indices)};
  }
  static INLINE int32_t seed(int centre, int32_t low, int32_t high) {
    return NarrowDot::seed(centre / 16, low, high);
  }

  INLINE void start(Ints seeds) {
    low.start(Ints{});
    high.start(seeds);
  }
  INLINE void add(Codes codes, Ints activations) {
    low.add(codes.low, activations);
    high.add(codes.high, activations);
  }
  INLINE Ints total() const { return low.total() + high.total(16); }

  NarrowDot low, high;
};

// A pair of products of 7-bit codes cannot saturate, but two pairs can overflow, so each is
// widened.
struct PairDot {
  using Codes = Ints;
  static constexpr int kVectors = 2;

  static INLINE Codes prepare(Ints bytes, int) { return bytes; }
  static INLINE int32_t seed(int centre, int32_t low, int32_t high) {
    return -centre * (low + high);
  }

  INLINE void start(Ints seeds) { sums = seeds; }
  INLINE void add(Codes codes, Ints activations) {
    __m256i pairs;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                 : "+x"(sums), "=&x"(pairs)
                 : "x"(codes), "x"(activations), "x"(_mm256_set1_epi16(1)));
  }
  INLINE Ints total() const { return sums; }

  Ints sums;
};

template <int Bits>
using Dot =
    std::conditional_t<Bits == 8, WideDot, std::conditional_t<Bits == 7, PairDot, NarrowDot>>;

}  // namespace ferrule

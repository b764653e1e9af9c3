// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

namespace ferrule {

constexpr int kLanes = 8;
constexpr int kFloatTokens = 6;  // Tokens in a register tile, against 2 vectors of float weights.
constexpr int kDotTokens = 4;    // The same against quantized ones.
constexpr int kQueries = 3;      // Queries in an attention tile, against 4 keys.

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Unsigned = uint32_t __attribute__((vector_size(32)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_f16(void* to, Floats values) { store(to, _mm256_cvtps_ph(values, 0)); }
INLINE Ints load_u16(const void* from) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Ints load_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

INLINE void store_i8(void* to, Ints values) {
  __m256i all = __m256i(values);
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

// Replaces each byte, which is below 16, with its entry in `table`.
INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}

// The sum of each vector's lanes. The order of additions is the same for all four.
INLINE Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
  Floats ab = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xEE);
  Floats cd = _mm256_shuffle_ps(c, d, 0x44) + _mm256_shuffle_ps(c, d, 0xEE);
  Floats all = _mm256_shuffle_ps(ab, cd, 0x88) + _mm256_shuffle_ps(ab, cd, 0xDD);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

// Sums (code - Centre) * activation over one group, in two 16-bit halves for each lane.
//
// Widening once a group, not once a product, halves the multiplies. It is exact: a pair of products
// of codes below 64 cannot saturate; the seed takes Centre off up front; and although the running
// sum may wrap, the final one is at most 16 * 16 * 127 (or 8 * 32 * 127) in magnitude.
template <int Bits, int Centre>
struct Dot {
  using Codes = Ints;
  static constexpr int kVectors = 2;

  static INLINE Codes prepare(Ints bytes) { return bytes; }

  // `low` is the sum of the activations in bytes 0 and 1 of each 4, and `high` that of the rest.
  static INLINE int32_t seed(int32_t low, int32_t high) {
    return uint16_t(-Centre * low) | uint32_t(-Centre * high) << 16;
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
template <>
struct Dot<8, 128> {
  struct Codes {
    Ints low, high;
  };
  static constexpr int kVectors = 1;

  static INLINE Codes prepare(Ints bytes) {
    return {bytes & 0x0F0F0F0F, Ints(Unsigned(bytes) >> 4) & 0x0F0F0F0F};
  }
  static INLINE int32_t seed(int32_t low, int32_t high) { return Dot<4, 8>::seed(low, high); }

  INLINE void start(Ints seeds) {
    low.start(Ints{});
    high.start(seeds);
  }
  INLINE void add(Codes codes, Ints activations) {
    low.add(codes.low, activations);
    high.add(codes.high, activations);
  }
  INLINE Ints total() const { return low.total() + high.total(16); }

  Dot<4, 0> low;
  Dot<4, 8> high;
};

}  // namespace ferrule

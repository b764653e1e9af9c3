// AVX-512 F, BW, DQ, VL and VNNI: 32 registers of 16 lanes. simd_avx2.h explains each name.
#pragma once

// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace ferrule {

constexpr int kLanes = 16;
constexpr int kFloatTokens = 8;
constexpr int kDotTokens = 8;
constexpr int kQueries = 6;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Unsigned = uint32_t __attribute__((vector_size(64)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_f16(void* to, Floats values) { store(to, _mm512_cvtps_ph(values, 0)); }
INLINE Ints load_u16(const void* from) { return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE Ints load_i8(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_i8(void* to, Ints values) { store(to, _mm512_cvtsepi32_epi8(__m512i(values))); }

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(bytes)));
}

INLINE Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
  Floats ab = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xEE);
  Floats cd = _mm512_shuffle_ps(c, d, 0x44) + _mm512_shuffle_ps(c, d, 0xEE);
  Floats all = _mm512_shuffle_ps(ab, cd, 0x88) + _mm512_shuffle_ps(ab, cd, 0xDD);
  __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

// vpdpbusd adds straight into 32 bits, so codes of any width are safe.
template <int Bits, int Centre>
struct Dot {
  using Codes = Ints;
  static constexpr int kVectors = 2;

  static INLINE Codes prepare(Ints bytes) { return bytes; }
  static INLINE int32_t seed(int32_t low, int32_t high) { return -Centre * (low + high); }

  INLINE void start(Ints seeds) { sums = __m512i(seeds); }
  INLINE void add(Codes codes, Ints activations) {
    sums = _mm512_dpbusd_epi32(sums, __m512i(codes), __m512i(activations));
  }
  INLINE Ints total() const { return Ints(sums); }

  __m512i sums;
};

}  // namespace ferrule

// What the AVX2 and AVX-VNNI tiers share, with FMA and F16C: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

namespace ferrule {

constexpr int kLanes = 8;
constexpr int kFloatTokens = 6;    // Tokens in a register tile, against 2 vectors of float weights.
constexpr int kDecodeVectors = 2;  // Vectors of quantized weights that meet a lone token at once.
constexpr int kQueries = 3;        // Queries in an attention tile, against 4 vectors.

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Unsigned = uint32_t __attribute__((vector_size(32)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Floats splat_f16(const void* from) {
  return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from)));
}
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

#define FERRULE_TURNS_HALVES

// Calls `body` with each of 16 columns of 8 rows. Turned before they are widened, halves take half
// the shuffles, and none of those that cross lanes.
INLINE void each_column_of_halves(const uint8_t* const* rows, int64_t byte, auto body) {
  __m256i a[8], b[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    __m256i even = load<__m256i>(rows[i] + byte), odd = load<__m256i>(rows[i + 1] + byte);
    a[i] = _mm256_unpacklo_epi16(even, odd), a[i + 1] = _mm256_unpackhi_epi16(even, odd);
  }
  UNROLL for (int i = 0; i < 8; i += 2) {
    __m256i near = a[i / 4 * 4 + i / 2 % 2], far = a[i / 4 * 4 + i / 2 % 2 + 2];
    b[i] = _mm256_unpacklo_epi32(near, far), b[i + 1] = _mm256_unpackhi_epi32(near, far);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    a[2 * i] = _mm256_unpacklo_epi64(b[i], b[i + 4]);
    a[2 * i + 1] = _mm256_unpackhi_epi64(b[i], b[i + 4]);
  }
  UNROLL for (int i = 0; i < 8; ++i) body(i, _mm256_cvtph_ps(_mm256_castsi256_si128(a[i])));
  UNROLL for (int i = 0; i < 8; ++i)
      body(8 + i, _mm256_cvtph_ps(_mm256_extracti128_si256(a[i], 1)));
}

#define FERRULE_FINDS_WORDS

// A broadcast is only a load, and a blend runs on any pipe. An insert would wait for the shuffler.
INLINE Ints find_words(const int32_t* table, const uint32_t* indices) {
  auto word = [&](int lane) { return _mm256_set1_epi32(table[indices[lane]]); };
  auto two = [&](int lane) { return _mm256_blend_epi32(word(lane), word(lane + 1), 0xAA); };
  auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xCC); };
  return Ints(_mm256_blend_epi32(four(0), four(4), 0xF0));
}

}  // namespace ferrule

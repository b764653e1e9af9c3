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

#define FERRULE_FINDS_WORDS

// A broadcast is only a load, and a blend runs on any pipe. An insert would wait for the shuffler.
INLINE Ints find_words(const int32_t* table, const uint32_t* indices) {
  auto word = [&](int lane) { return _mm256_set1_epi32(table[indices[lane]]); };
  auto two = [&](int lane) { return _mm256_blend_epi32(word(lane), word(lane + 1), 0xAA); };
  auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xCC); };
  return Ints(_mm256_blend_epi32(four(0), four(4), 0xF0));
}

}  // namespace ferrule

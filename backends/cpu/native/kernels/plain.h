// The types that can be read a vector at a time where they lie: floats, and a cache's blocks.
#pragma once

#include <cmath>

#include "simd.h"

namespace ferrule {

struct F32 {
  static constexpr int kBytes = 4;
  static INLINE Floats vector(const uint8_t* row, int64_t at) { return load<Floats>(row + 4 * at); }
  static INLINE void put(uint8_t* to, Floats values) { store(to, values); }
};

struct F16 {
  static constexpr int kBytes = 2;
  static INLINE Floats vector(const uint8_t* row, int64_t at) { return load_f16(row + 2 * at); }
  static INLINE void put(uint8_t* to, Floats values) { store_f16(to, values); }
};

struct BF16 {
  static constexpr int kBytes = 2;
  static INLINE Floats vector(const uint8_t* row, int64_t at) {
    return Floats(load_u16(row + 2 * at) << 16);
  }
};

// Reads no further than the row's end: lanes past `count` are zeros.
template <class F>
INLINE Floats vector_some(const uint8_t* row, int64_t at, uint64_t count) {
  if constexpr (requires { F::kBytes; }) {  // Whole blocks never end inside a vector.
    if (count < kLanes) {
      uint8_t padded[kLanes * F::kBytes] = {};
      std::memcpy(padded, row + at * F::kBytes, count * F::kBytes);
      return F::vector(padded, 0);
    }
  }
  return F::vector(row, at);
}

template <class F>
void decode_floats(const uint8_t* from, int64_t count, float* values) {
  for (int64_t i = 0; i < count; i += kLanes)
    store_some(values + i, vector_some<F>(from, i, count - i), count - i);
}

template <class F>
void encode_floats(const float* values, int64_t count, uint8_t* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) F::put(to + i * F::kBytes, load<Floats>(values + i));
  if (i == count) return;
  uint8_t padded[kLanes * F::kBytes];
  F::put(padded, load_some(values + i, count - i));
  std::memcpy(to + i * F::kBytes, padded, (count - i) * F::kBytes);
}

struct CachedQ8_0 {
  static INLINE Floats vector(const uint8_t* row, uint64_t at) {
    const uint8_t* block = row + at / 32 * 34;
    return to_floats(load_i8(block + 2 + at % 32)) * splat_f16(block);
  }

  // The same bytes as the gguf package's quantizer, which rounds halves away from zero.
  static void encode(const float* values, int64_t count, uint8_t* to) {
    for (; count > 0; count -= 32, values += 32, to += 34) {
      int32_t peak = 0;  // Compared as integers, so that a NaN wins and reaches the scale.
      for (int i = 0; i < 32; ++i) peak = std::max(peak, load<int32_t>(values + i) & 0x7FFFFFFF);
      float scale = std::bit_cast<float>(peak) / 127, inverse = scale > 1e-36f ? 1 / scale : 0;
      store(to, float_to_half(scale));
      for (int i = 0; i < 32; ++i) {
        float scaled = values[i] * inverse;
        to[2 + i] = int32_t(scaled + std::copysign(0.49999997f, scaled));
      }
    }
  }
};

struct CachedQ4_0 {
  static INLINE Floats vector(const uint8_t* row, uint64_t at) {
    const uint8_t* block = row + at / 32 * 18;
    Ints codes = load_i8(block + 2 + at % 16) >> int(at % 32 / 16 * 4) & 15;
    return to_floats(codes - 8) * splat_f16(block);
  }

  // The same bytes as the gguf package's quantizer: the first of the largest values becomes -8.
  static void encode(const float* values, int64_t count, uint8_t* to) {
    auto size = [](float value) { return std::bit_cast<int32_t>(value) & 0x7FFFFFFF; };
    for (; count > 0; count -= 32, values += 32, to += 18) {
      float scale = *std::ranges::max_element(values, values + 32, {}, size) / -8;
      float inverse = std::abs(scale) > 1e-36f ? 1 / scale : 0;
      store(to, float_to_half(scale));
      auto code = [&](int i) { return std::clamp(int32_t(values[i] * inverse + 8.5f), 0, 15); };
      for (int i = 0; i < 16; ++i) to[2 + i] = code(i) | code(i + 16) << 4;
    }
  }
};

}  // namespace ferrule

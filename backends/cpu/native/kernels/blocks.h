// GGUF's block formats as they are in a file. Each reads one block into the same plain form.
#pragma once

#include "simd.h"

namespace ferrule {

// A value is d * scale[group] * (code - kZero) + m (blocks of 32, which have no `scale`), or
// d * scale[group] * (code - kZero) - m * minimum[group] (blocks of 256).
struct Block {
  uint8_t code[256];
  uint16_t d, m;
  int8_t scale[16];
  uint8_t minimum[8];
};

template <int Values, int Bytes, int Bits, int Group, int Zero, bool HasMinimum>
struct BlockFormat {
  static constexpr int kValues = Values, kBytes = Bytes, kBits = Bits, kGroup = Group, kZero = Zero;
  static constexpr bool kHasMinimum = HasMinimum, kHasSubscales = Values > Group;
  // If so, a code stands for its entry in `kCodebook`, and kZero is taken from that.
  static constexpr bool kHasCodebook = false;
};

// Low nibbles are the first `count` codes, and high nibbles the next.
INLINE void split_nibbles(const uint8_t* __restrict bytes, int count, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) {
    codes[i] = bytes[i] & 15;
    codes[count + i] = bytes[i] >> 4;
  }
}

// Q4_0, Q4_1, Q5_0 and Q5_1: d, then m if any, then the fifth bits if any, then the nibbles.
template <int Bytes, int Bits, int Zero, bool HasMinimum>
struct Nibbles : BlockFormat<32, Bytes, Bits, 32, Zero, HasMinimum> {
  static INLINE void read(const uint8_t* from, Block& block) {
    block.d = load<uint16_t>(from);
    if (HasMinimum) block.m = load<uint16_t>(from + 2);
    split_nibbles(from + Bytes - 16, 16, block.code);
    if constexpr (Bits == 5) {
      uint32_t fifth = load<uint32_t>(from + Bytes - 20);
      for (int i = 0; i < 32; ++i) block.code[i] |= (fifth >> i & 1) << 4;
    }
  }
};

using Q4_0 = Nibbles<18, 4, 8, false>;
using Q4_1 = Nibbles<20, 4, 0, true>;
using Q5_0 = Nibbles<22, 5, 16, false>;
using Q5_1 = Nibbles<24, 5, 0, true>;

struct IQ4_NL : Nibbles<18, 4, 128, false> {
  static constexpr uint8_t kCodebook[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                            129, 141, 153, 166, 181, 197, 217, 241};
  static constexpr bool kHasCodebook = true;
};

struct Q8_0 : BlockFormat<32, 34, 8, 32, 128, false> {
  static INLINE void read(const uint8_t* __restrict from, Block& __restrict block) {
    block.d = load<uint16_t>(from);
    for (int i = 0; i < 32; ++i) block.code[i] = from[2 + i] ^ 128;
  }
};

// Q4_K and Q5_K: d, m, eight 6-bit scales and minimums in 12 bytes, the fifth bits if any, then
// the nibbles in runs of 64 values.
template <int Bytes, int Bits>
struct SuperNibbles : BlockFormat<256, Bytes, Bits, 32, 0, true> {
  static INLINE void read(const uint8_t* __restrict from, Block& __restrict block) {
    block.d = load<uint16_t>(from);
    block.m = load<uint16_t>(from + 2);
    for (int i = 0; i < 4; ++i) {
      uint8_t scale = from[4 + i], minimum = from[8 + i], later = from[12 + i];
      block.scale[i] = scale & 63;
      block.minimum[i] = minimum & 63;
      block.scale[4 + i] = (later & 15) | (scale >> 6) << 4;
      block.minimum[4 + i] = (later >> 4) | (minimum >> 6) << 4;
      split_nibbles(from + Bytes - 128 + 32 * i, 32, block.code + 64 * i);
    }
    if constexpr (Bits == 5) {
      UNROLL for (int group = 0; group < 8; ++group) {
        for (int i = 0; i < 32; ++i) block.code[32 * group + i] |= (from[16 + i] >> group & 1) << 4;
      }
    }
  }
};

using Q4_K = SuperNibbles<144, 4>;
using Q5_K = SuperNibbles<176, 5>;

// The nibbles in runs of 128 values, the upper 2 bits, sixteen 8-bit scales, then d.
struct Q6_K : BlockFormat<256, 210, 6, 16, 32, false> {
  static INLINE void read(const uint8_t* __restrict from, Block& __restrict block) {
    for (int half = 0; half < 2; ++half) {
      uint8_t* codes = block.code + 128 * half;
      const uint8_t* upper = from + 128 + 32 * half;
      split_nibbles(from + 64 * half, 64, codes);
      UNROLL for (int part = 0; part < 4; ++part) {
        for (int i = 0; i < 32; ++i) codes[32 * part + i] |= (upper[i] >> 2 * part & 3) << 4;
      }
    }
    std::memcpy(block.scale, from + 192, 16);
    block.d = load<uint16_t>(from + 208);
  }
};

template <class F>
void decode_blocks(const uint8_t* from, int64_t count, float* values) {
  for (int64_t done = 0; done < count; done += F::kValues, from += F::kBytes) {
    Block block;
    F::read(from, block);
    for (int group = 0; group < F::kValues / F::kGroup; ++group) {
      float scale = half_to_float(block.d), minimum = F::kHasMinimum ? half_to_float(block.m) : 0;
      if constexpr (F::kHasSubscales) scale *= block.scale[group];
      if constexpr (F::kHasSubscales && F::kHasMinimum) minimum *= -float(block.minimum[group]);
      for (int i = group * F::kGroup; i < (group + 1) * F::kGroup; ++i) {
        int code = block.code[i];
        if constexpr (F::kHasCodebook) code = F::kCodebook[code];
        float value = scale * (code - F::kZero);
        values[done + i] = F::kHasMinimum ? value + minimum : value;
      }
    }
  }
}

}  // namespace ferrule

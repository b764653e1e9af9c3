// A strip of a block format, which is its rows' blocks interleaved as block.h describes, one after
// another: how it is made, and how values are read back from it.
#pragma once

#include "block.h"

namespace ferrule {

template <class F>
struct Strip {
  static constexpr int kBlockBytes = F::kBytes * kLanes;

  static void interleave(const uint8_t* rows, int count, int64_t columns, uint8_t* strip) {
    for (int64_t index = 0, blocks = columns / F::kValues; index < blocks; ++index) {
      F into;
      into.data = strip + index * kBlockBytes;
      for (int lane = 0; lane < count; ++lane) {
        const uint8_t* from = rows + (lane * blocks + index) * F::kBytes;
        _Pragma("GCC unroll 64") for (int at = 0; at < F::kBytes; at += F::field_bytes(at)) {
          int bytes = F::field_bytes(at);
          std::memcpy(into.data + at * kLanes + lane * bytes, from + at, bytes);
        }
      }
      into.rearrange();
    }
  }

  // One column of all the rows, decoded.
  static INLINE Floats column(uint8_t* strip, uint32_t index) {
    F from;
    from.data = strip + index / F::kValues * kBlockBytes;
    unsigned slab = index % F::kValues / kSlab, step = index % kSlab / 4;
    unsigned group = step * F::kGroups / kSteps;
    from.fetch(slab * kSteps + step, slab * kSteps + step + 1);
    Ints codes = shift_right(from.codes(slab, step), index % 4 * 8) & 255;
    Floats values = from.scale(slab, group) * to_floats(codes - F::kZero);
    if constexpr (kHasMinimum<F>) values += from.minimum(slab, group);
    return values;
  }

  static void slab(uint8_t* strip, int64_t first, int, Floats* columns) {
    F from;
    from.data = strip + first / F::kValues * kBlockBytes;
    unsigned slab = first % F::kValues / kSlab;
    from.fetch(slab * kSteps, (slab + 1) * kSteps);
    for (unsigned group = 0, step = 0; group < F::kGroups; ++group) {
      Floats scale = from.scale(slab, group), minimum{};
      if constexpr (kHasMinimum<F>) minimum = from.minimum(slab, group);
      for (; step < (group + 1) * kSteps / F::kGroups; ++step) {
        Ints codes = from.codes(slab, step);
        UNROLL for (int i = 0; i < 4; ++i) {
          *columns++ = fma(scale, to_floats((shift_right(codes, 8 * i) & 255) - F::kZero), minimum);
        }
      }
    }
  }

  __attribute__((noinline)) static void extract(uint8_t* strip, int lane, int64_t columns,
                                                float* values) {
    for (int64_t index = 0; index < columns; ++index) values[index] = column(strip, index)[lane];
  }

  // Decodes blocks as they are in a file, by taking them for the rows of a strip.
  static void decode(const uint8_t* from, int64_t count, float* values) {
    for (int64_t left = count / F::kValues; left > 0; left -= kLanes) {
      int blocks = std::min<int64_t>(left, kLanes);
      alignas(64) uint8_t strip[kBlockBytes] = {};
      interleave(from, blocks, F::kValues, strip);
      for (int index = 0; index < F::kValues; ++index) {
        Floats decoded = column(strip, index);
        for (int lane = 0; lane < blocks; ++lane) values[lane * F::kValues + index] = decoded[lane];
      }
      from += blocks * F::kBytes;
      values += blocks * F::kValues;
    }
  }
};

}  // namespace ferrule

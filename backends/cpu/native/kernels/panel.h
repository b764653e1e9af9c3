// The packed layout of a block format: one block of each of 32 rows, stored together.
//
//   d        32 halves
//   m        32 halves, if the format has minimums
//   scales   planes of 32 bytes, if it has sub-scales: one signed scale a group; or, with minimums,
//            8 of (scale | minimum's top 2 bits << 6) and 4 of two minimums' low nibbles
//   codes    for each slab of 32 columns, `kBits` planes of 128 bytes
//
// A plane has 4 bytes for each row, and a step is the 4 columns that one dot instruction takes.
// With 8 bits, plane s is step s. With fewer, planes 0 to 3 hold the nibbles of two steps each, and
// the other planes hold the upper bits of all 8 steps.
#pragma once

#include "blocks.h"
#include "format.h"

namespace ferrule {

constexpr int kSlab = 32, kSteps = kSlab / 4, kPlane = 4 * kPanelRows;

template <class F>
struct Panel {
  static constexpr int kBlockBytes = F::kBytes * kPanelRows, kSlabs = F::kValues / kSlab;
  static constexpr int kSlabBytes = F::kBits * kPlane, kGroups = kSlab / F::kGroup;
  static constexpr int kScalesAt = (F::kHasMinimum ? 4 : 2) * kPanelRows;
  static constexpr int kCodesAt = kBlockBytes - kSlabs * kSlabBytes;
  static constexpr int kUpperBits = F::kBits == 8 ? 0 : F::kBits - 4;
  static constexpr int32_t kEachByte = 0x01010101;

  // One slab of a panel. `v` picks a vector's worth of rows.
  struct Slab {
    const uint8_t* block;
    int index;

    // Unsigned codes, 4 in each lane, with any codebook applied.
    INLINE Ints codes(int step, int v) const {
      const uint8_t* planes = block + kCodesAt + index * kSlabBytes + v * sizeof(Ints);
      if constexpr (F::kBits == 8) return load<Ints>(planes + step * kPlane);
      Ints codes =
          shift_right(load<Ints>(planes + step / 2 * kPlane), step % 2 * 4) & 15 * kEachByte;
      if constexpr (F::kHasCodebook) codes = look_up(F::kCodebook, codes);
      if constexpr (kUpperBits > 0) {
        int bit = step * kUpperBits, up = 4 - bit % 8;
        Ints upper = load<Ints>(planes + (4 + bit / 8) * kPlane);
        upper = up >= 0 ? upper << up : shift_right(upper, -up);
        codes |= upper & (((1 << kUpperBits) - 1) << 4) * kEachByte;
      }
      return codes;
    }

    INLINE Floats scale(int group, int v) const {
      Floats d = load_f16(block + 2 * v * kLanes);
      if constexpr (!F::kHasSubscales) return d;
      Ints scales = subscales(index * kGroups + group, v);
      return d * to_floats(F::kHasMinimum ? scales & 63 : scales);
    }

    // What is added to every value of the slab.
    INLINE Floats minimum(int v) const {
      Floats m = load_f16(block + 2 * (kPanelRows + v * kLanes));
      if constexpr (!F::kHasSubscales) return m;
      Ints low = subscales(8 + index / 2, v) >> index % 2 * 4 & 15;
      return -m * to_floats(low | (subscales(index, v) >> 2 & 48));
    }

    INLINE Ints subscales(int plane, int v) const {
      return load_i8(block + kScalesAt + plane * kPanelRows + v * kLanes);
    }
  };

  static INLINE Slab slab(const uint8_t* panel, uint64_t index) {
    return {panel + index / kSlabs * kBlockBytes, int(index % kSlabs)};
  }

  static void pack(const uint8_t* rows, int count, int64_t columns, uint8_t* panel) {
    int64_t blocks = columns / F::kValues;
    if (count < kPanelRows) std::memset(panel, 0, blocks * kBlockBytes);
    for (int64_t b = 0; b < blocks; ++b) {
      for (int row = 0; row < count; ++row) {
        Block block;
        F::read(rows + (row * blocks + b) * F::kBytes, block);
        put_scales(block, row, panel + b * kBlockBytes);
        for (int s = 0; s < kSlabs; ++s)
          put_codes(block.code + s * kSlab,
                    panel + b * kBlockBytes + kCodesAt + s * kSlabBytes + 4 * row);
      }
    }
  }

  static void extract(const uint8_t* panel, int row, int64_t columns, float* values) {
    int v = row / kLanes, lane = row % kLanes;
    for (int64_t index = 0; index < columns / kSlab; ++index) {
      Slab from = slab(panel, index);
      float minimum = F::kHasMinimum ? from.minimum(v)[lane] : 0;
      for (int step = 0; step < kSteps; ++step) {
        float scale = from.scale(4 * step / F::kGroup, v)[lane];
        int32_t codes = from.codes(step, v)[lane];
        for (int i = 0; i < 4; ++i) {
          float value = scale * ((codes >> 8 * i & 255) - F::kZero);
          *values++ = F::kHasMinimum ? value + minimum : value;
        }
      }
    }
  }

 private:
  static INLINE void put_scales(const Block& block, int row, uint8_t* to) {
    store(to + 2 * row, block.d);
    if constexpr (F::kHasMinimum) store(to + 2 * (kPanelRows + row), block.m);
    uint8_t* planes = to + kScalesAt + row;
    if constexpr (F::kHasSubscales && F::kHasMinimum) {
      for (int i = 0; i < 8; ++i)
        planes[i * kPanelRows] = block.scale[i] | block.minimum[i] >> 4 << 6;
      for (int i = 0; i < 4; ++i)
        planes[(8 + i) * kPanelRows] = (block.minimum[2 * i] & 15) | block.minimum[2 * i + 1] << 4;
    } else if constexpr (F::kHasSubscales) {
      for (int i = 0; i < F::kValues / F::kGroup; ++i) planes[i * kPanelRows] = block.scale[i];
    }
  }

  static INLINE void put_codes(const uint8_t* codes, uint8_t* to) {
    uint32_t planes[F::kBits] = {};
    UNROLL for (int step = 0; step < kSteps; ++step) {
      uint32_t four = load<uint32_t>(codes + 4 * step);
      if constexpr (F::kBits == 8) {
        planes[step] = four;
      } else {
        planes[step / 2] |= (four & 15 * kEachByte) << step % 2 * 4;
      }
      if constexpr (kUpperBits > 0)
        planes[4 + step * kUpperBits / 8] |= (four >> 4 & 3 * kEachByte) << step * kUpperBits % 8;
    }
    UNROLL for (int plane = 0; plane < F::kBits; ++plane) store(to + plane * kPlane, planes[plane]);
  }
};

}  // namespace ferrule

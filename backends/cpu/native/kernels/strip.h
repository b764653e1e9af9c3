// The packed layout of a block format: one block of each of a strip's rows, stored together.
//
//   d        a half for each row
//   m        a half for each row, if the format has minimums
//   scales   planes of a byte for each row, if it has sub-scales: one signed scale a group; or,
//            with minimums, 8 of (scale | minimum's top 2 bits << 6) and 4 of minimums' low nibbles
//   codes    for each slab of 32 columns, `kBits` planes of 4 bytes for each row
//
// A step is the 4 columns that one dot instruction takes. With 8 bits, plane s is step s. With
// fewer, planes 0 to 3 hold the nibbles of two steps each, and the rest hold all the upper bits.
#pragma once

#include "blocks.h"
#include "format.h"

namespace ferrule {

constexpr int kSlab = 32, kSteps = kSlab / 4, kPlane = sizeof(Ints);

template <class F>
struct Strip {
  static constexpr int kBlockBytes = F::kBytes * kLanes, kSlabs = F::kValues / kSlab;
  static constexpr int kSlabBytes = F::kBits * kPlane, kGroups = kSlab / F::kGroup;
  static constexpr int kScalesAt = (F::kHasMinimum ? 4 : 2) * kLanes;
  static constexpr int kCodesAt = kBlockBytes - kSlabs * kSlabBytes;
  static constexpr int kUpperBits = F::kBits == 8 ? 0 : F::kBits - 4;
  static constexpr int32_t kEachByte = 0x01010101;

  struct Slab {
    const uint8_t* block;
    uint64_t index;  // Within the block.

    // Unsigned codes, 4 in each lane, with any codebook applied.
    INLINE Ints codes(int step) const {
      const uint8_t* planes = block + kCodesAt + index * kSlabBytes;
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

    INLINE Floats scale(int group) const {
      Floats d = load_f16(block);
      if constexpr (!F::kHasSubscales) return d;
      Ints scales = subscales(index * kGroups + group);
      return d * to_floats(F::kHasMinimum ? scales & 63 : scales);
    }

    // What is added to every value of the slab.
    INLINE Floats minimum() const {
      Floats m = load_f16(block + 2 * kLanes);
      if constexpr (!F::kHasSubscales) return m;
      Ints low = subscales(8 + index / 2) >> int(index % 2 * 4) & 15;
      return -m * to_floats(low | (subscales(index) >> 2 & 48));
    }

    INLINE Ints subscales(uint64_t plane) const {
      return load_i8(block + kScalesAt + plane * kLanes);
    }
  };

  static INLINE Slab slab(const uint8_t* strip, uint64_t index) {
    return {strip + index / kSlabs * kBlockBytes, index % kSlabs};
  }

  static void interleave(const uint8_t* rows, int count, int64_t columns, uint8_t* strip) {
    int64_t blocks = columns / F::kValues;
    for (int64_t b = 0; b < blocks; ++b, strip += kBlockBytes) {
      for (int lane = 0; lane < count; ++lane) {
        Block block;
        F::read(rows + (lane * blocks + b) * F::kBytes, block);
        put_scales(block, lane, strip);
        for (int s = 0; s < kSlabs; ++s)
          put_codes(block.code + s * kSlab, strip + kCodesAt + s * kSlabBytes + 4 * lane);
      }
    }
  }

  // One column of all the rows, decoded.
  static INLINE Floats column(const uint8_t* strip, uint32_t index) {
    Slab from = slab(strip, index / kSlab);
    Ints codes = shift_right(from.codes(index % kSlab / 4), index % 4 * 8) & 255;
    Floats values = from.scale(index % kSlab / F::kGroup) * to_floats(codes - F::kZero);
    if constexpr (F::kHasMinimum) values += from.minimum();
    return values;
  }

  static void extract(const uint8_t* strip, int lane, int64_t columns, float* values) {
    for (int64_t index = 0; index < columns; ++index) values[index] = column(strip, index)[lane];
  }

 private:
  static INLINE void put_scales(const Block& block, int lane, uint8_t* to) {
    store(to + 2 * lane, block.d);
    if constexpr (F::kHasMinimum) store(to + 2 * (kLanes + lane), block.m);
    uint8_t* planes = to + kScalesAt + lane;
    if constexpr (F::kHasSubscales && F::kHasMinimum) {
      for (int i = 0; i < 8; ++i) planes[i * kLanes] = block.scale[i] | block.minimum[i] >> 4 << 6;
      for (int i = 0; i < 4; ++i)
        planes[(8 + i) * kLanes] = (block.minimum[2 * i] & 15) | block.minimum[2 * i + 1] << 4;
    } else if constexpr (F::kHasSubscales) {
      for (int i = 0; i < F::kValues / F::kGroup; ++i) planes[i * kLanes] = block.scale[i];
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

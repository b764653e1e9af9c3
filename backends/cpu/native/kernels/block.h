// What the block formats share: one block of each of a strip's rows, read a row to a lane.
//
// The blocks are kept as they are in a file, but interleaved field by field: the field at byte `at`
// of every row lies at `at * kLanes`. A field is a 32-bit word, but for a few narrow ones that hold
// scales. So a format is decoded once, as its specification has it, for all the rows at a time.
//
// A slab is 32 columns. A step is the 4 of them that one dot instruction takes, and a group those
// that share a scale. A value is scale * (code - kZero) + minimum, and a format gives:
//
//   codes(slab, step)      4 unsigned codes in each lane
//   scale(slab, group)
//   minimum(slab, group)   if it has any
//   kBook, indices(...)    if its codes are whole bytes from a codebook, which AVX2 reads by halves
#pragma once

#include "simd.h"

namespace ferrule {

constexpr int kSlab = 32, kSteps = kSlab / 4;
constexpr int32_t kEachByte = 0x01010101;

struct BlockSize {
  int values, bytes, group;
  int narrow_at = 0, narrow_bytes = 2;  // Halves, or a lone byte.
};

// Codes are below 2^Bits, after any codebook.
template <BlockSize Size, int Bits, int Zero>
struct Block {
  static constexpr int kValues = Size.values, kBytes = Size.bytes, kSlabs = kValues / kSlab;
  static constexpr int kGroups = kSlab / Size.group, kBits = Bits, kZero = Zero;
  // Whether a block's slabs are written out, so that their shifts are constants.
  static constexpr bool kUnrolls = true;

  static constexpr int field_bytes(int at) {
    bool narrow = at >= Size.narrow_at && at < Size.narrow_at + Size.narrow_bytes;
    return narrow ? std::min(Size.narrow_bytes, 2) : 4;
  }

  // A format may move bits about, once, when it is packed, to make them cheaper to read.
  INLINE void rearrange() {}
  // It may also have work to do before the codes of steps `first` to `end` of the block are read.
  INLINE void fetch(unsigned /*first*/, unsigned /*end*/) {}

  INLINE Ints word(int at) const { return load<Ints>(data + at * kLanes); }
  INLINE void set_word(int at, Ints values) { store(data + at * kLanes, values); }
  INLINE Floats half(int at) const { return load_f16(data + at * kLanes); }

  // `count` bits, from bit `first` of the words that start at `at`. They are within one word.
  INLINE Ints bits(int at, unsigned first, int count) const {
    return shift_right(word(at + first / 32 * 4), first % 32) & ((1 << count) - 1);
  }

  // In each byte of a word, `count` bits from bit `from`, moved to bit `to`.
  INLINE Ints in_bytes(int at, int from, int count, int to = 0) const {
    Ints moved = from >= to ? shift_right(word(at), from - to) : word(at) << (to - from);
    return moved & (((1 << count) - 1) << to) * kEachByte;
  }

  uint8_t* data;
};

// Takes a bit for each column of a slab to where the column's nibble would be in the word of its
// pair of steps, plus the number of that pair.
INLINE Ints spread_bits(Ints columns) {
  Ints spread{};
  for (int i = 0; i < kSlab; ++i) spread |= (columns >> i & 1) << (i % 4 * 8 + (i & 4) + i / 8);
  return spread;
}

using Codebook = std::array<uint8_t, 16>;

constexpr Codebook biased(std::array<int, 16> levels, int zero) {
  Codebook codes;
  for (int i = 0; i < 16; ++i) codes[i] = levels[i] + zero;
  return codes;
}

template <class F>
constexpr bool kHasMinimum = requires(F block) { block.minimum(0, 0); };

}  // namespace ferrule

// Two ways to look up a grid, whose entries are runs of 8 or 4 ranks. Each has:
//
//   table, arranged(ranks)      the grid as it needs it, from a byte for each value
//   fetch(format, first, end)   takes format.index(run) for those steps of a block
//   signed_ranks(...)           a byte for each value of a fetched step, with its sign as bit 3.
//                               `signs` has an even step's there, and an odd step's as bit 7
#pragma once

#include "block.h"

namespace ferrule {

#ifndef FERRULE_FINDS_WORDS
INLINE Ints find_words(const int32_t* table, const uint32_t* indices) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{table[indices[Lane]]...};
  }(kEachLane);
}
#endif

// Loads a word for each lane, which on AMD's CPUs is faster than a gather instruction. A run of 8
// has its second step in the high nibbles.
template <int Entries, int Run>
class LoadedGrid {
  static constexpr int kRunSteps = Run / 4;

 public:
  static constexpr bool kUnrolls = false;  // A whole block would outgrow the cache of micro-ops.
  alignas(64) static inline std::array<int32_t, Entries> table;

  static auto arranged(const uint8_t* ranks) {
    decltype(table) packed{};
    for (int i = 0; i < Entries * Run; ++i)
      packed[i / Run] |= ranks[i] << (i % 4 * 8 + i % Run / 4 * 4);
    return packed;
  }

  // All the indices are stored first, so that no load waits for one. The entries are loaded among
  // the arithmetic, which hides them.
  INLINE void fetch(const auto& format, unsigned first, unsigned end) {
    first /= kRunSteps;
    end = divide_up(end, kRunSteps);
    _Pragma("GCC unroll 64") for (unsigned i = first; i < end; ++i) indices_[i] = format.index(i);
    asm volatile("" ::"r"(indices_) : "memory");  // Or GCC takes them out of their registers.
  }

  INLINE Ints signed_ranks(unsigned slab, unsigned step, Ints signs) const {
    const Ints* run = indices_ + slab * (kSteps / kRunSteps) + step / kRunSteps;
    Ints ranks = find_words(table.data(), reinterpret_cast<const uint32_t*>(run));
    if constexpr (Run == 4) return ranks | (shift_right(signs, step % 2 * 4) & 0x08080808);
    return shift_right(ranks | (signs & int32_t(0x88888888)), step % 2 * 4) & 0x0F0F0F0F;
  }

 private:
  Ints indices_[64 / kRunSteps];
};

#ifdef FERRULE_FINDS_SHORTS

// Finds two runs for each lane with permutes, whose cost grows with the table.
template <int Entries, int Run>
class PermutedGrid {
  static constexpr int kStepsPerVector = Run / 2;

 public:
  static constexpr bool kUnrolls = true;
  alignas(64) static inline std::array<uint16_t, Entries> table;

  // The ranks of a run of 4 have 3 bits, and those of a run of 8 have 2.
  static auto arranged(const uint8_t* ranks) {
    constexpr int kFour[] = {0, 8, 4, 12}, kEight[] = {0, 8, 2, 10, 4, 12, 6, 14};
    decltype(table) packed{};
    for (int i = 0; i < Entries * Run; ++i)
      packed[i / Run] |= ranks[i] << (Run == 4 ? kFour[i % 4] : kEight[i % 8]);
    return packed;
  }

  INLINE void fetch(const auto& format, unsigned first, unsigned end) {
    first /= kStepsPerVector;
    end = divide_up(end, kStepsPerVector);
    UNROLL for (unsigned i = first; i < end; ++i) {
      pairs_[i] = format.index(2 * i) | format.index(2 * i + 1) << 16;
    }
    _Pragma("GCC unroll 1") for (unsigned i = first; i < end; ++i) {
      asm volatile("" ::: "memory");  // Or GCC hoists the table, and spills it.
      pairs_[i] = Ints(find_shorts<Entries>(table.data(), __m512i(pairs_[i])));
    }
  }

  INLINE Ints signed_ranks(unsigned slab, unsigned step, Ints signs) const {
    return ranks(slab * kSteps + step) | (shift_right(signs, step % 2 * 4) & 0x08080808);
  }

 private:
  INLINE Ints ranks(unsigned step) const {
    Ints pair = pairs_[step / kStepsPerVector];
    Ints entry = step / (kStepsPerVector / 2) % 2 ? shift_right(pair, 16) : pair & 0xFFFF;
    if constexpr (Run == 4) return (entry | entry << 12) & 0x07070707;
    return shift_right(entry | entry << 14, step % 2 * 4) & 0x03030303;
  }

  Ints pairs_[64 / kStepsPerVector];
};

template <int Entries, int Run>
using Grid =
    std::conditional_t<(Entries <= 512), PermutedGrid<Entries, Run>, LoadedGrid<Entries, Run>>;

#else

template <int Entries, int Run>
using Grid = LoadedGrid<Entries, Run>;

#endif

}  // namespace ferrule

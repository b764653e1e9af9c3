// The block formats in which an index picks a run of 8 or 4 values from a grid. block.h explains
// the names. A code comes from a codebook, by a nibble: 3 bits from the grid, under a sign.
#pragma once

#include <span>
#include <stdexcept>

#include "block.h"
#include "grid.h"

namespace ferrule {

inline constexpr Codebook kIq3S =
    biased({1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}, 16);
inline constexpr Codebook kIq3Xxs =
    biased({4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}, 64);
inline constexpr Codebook kIq2 = biased({8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}, 64);
// Eight times -1, 0 or 1, plus or minus an eighth.
inline constexpr Codebook kIq1 = biased({-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}, 16);

// A format `F` gives index(run), and signs(slab) in the order of `spread_bits`.
template <class F, BlockSize Size, int Entries, int Run, const Codebook& Levels>
struct GridBlock : Block<Size, (Levels[0] < 32 ? 5 : 7), (Levels[0] < 32 ? 16 : 64)> {
  static constexpr bool kUnrolls = Grid<Entries, Run>::kUnrolls;

  static void set_grid(std::span<const uint8_t> ranks) {
    if (ranks.size() != Entries * Run) throw std::invalid_argument("a grid's size is wrong");
    auto table = decltype(grid)::arranged(ranks.data());
    if (decltype(grid)::table != table)
      decltype(grid)::table = table;  // Another model may be reading it.
  }

  INLINE void fetch(unsigned first, unsigned end) { grid.fetch(format(), first, end); }

  INLINE Ints codes(unsigned slab, unsigned step) const {
    Ints signs = format().signs(slab) << (3 - step / 2);
    return look_up(Levels.data(), grid.signed_ranks(slab, step, signs));
  }

  // d * (2 * stored + 1) * unit
  static INLINE Floats odd_multiple(Floats d, Ints stored, float unit) {
    return d * fma(to_floats(stored), splat(2 * unit), splat(unit));
  }

  INLINE const F& format() const { return static_cast<const F&>(*this); }

  Grid<Entries, Run> grid;
};

// Some formats store only 7 of each 8 signs, since an even number are negative. Spread, the missing
// ones would be the word's top 4 bits, which keep whatever else they hold.
INLINE Ints spread_sevens(Ints sevens) {
  Ints columns{};
  for (int run = 0; run < 4; ++run) columns |= (sevens >> 7 * run & 127) << 8 * run;
  return spread_bits(columns) | (sevens & int32_t(0xF0000000));
}

INLINE Ints with_eighths(Ints spread) {
  Ints known = spread & 0x0FFFFFFF, parity = known ^ known << 16;
  parity ^= parity << 8;
  return known | ((parity ^ parity << 4) & int32_t(0xF0000000));
}

// d, then for each slab a word of indices, and one of signs under a 4-bit scale.
struct IQ2_XXS : GridBlock<IQ2_XXS, BlockSize{256, 66, 32}, 256, 8, kIq2> {
  INLINE void rearrange() {
    for (int at = 6; at < kBytes; at += 8) set_word(at, spread_sevens(word(at)));
  }
  INLINE Ints index(unsigned run) const { return bits(2 + run / 4 * 8, run % 4 * 8, 8); }
  INLINE Ints signs(unsigned slab) const { return with_eighths(word(6 + 8 * slab)); }
  INLINE Floats scale(unsigned slab, unsigned) const {
    return odd_multiple(half(0), bits(6 + 8 * slab, 28, 4), 0.125f);
  }
};

// d, a 9-bit index under 7 signs for each run, then 4-bit scales. Packed, a slab is as in IQ2_XXS,
// with the indices' ninth bits where that has its scale.
struct IQ2_XS : GridBlock<IQ2_XS, BlockSize{256, 74, 16}, 512, 8, kIq2> {
  INLINE void rearrange() {
    for (int at = 2; at < 66; at += 8) {
      Ints indices{}, rest{};
      for (int run = 0; run < 4; ++run) {
        indices |= bits(at, 16 * run, 8) << 8 * run;
        rest |= bits(at, 16 * run + 9, 7) << 7 * run | bits(at, 16 * run + 8, 1) << (28 + run);
      }
      set_word(at, indices);
      set_word(at + 4, spread_sevens(rest));
    }
  }
  INLINE Ints index(unsigned run) const {
    return bits(2 + run / 4 * 8, run % 4 * 8, 8) | bits(6 + run / 4 * 8, 28 + run % 4, 1) << 8;
  }
  INLINE Ints signs(unsigned slab) const { return with_eighths(word(6 + 8 * slab)); }
  INLINE Floats scale(unsigned slab, unsigned group) const {
    return odd_multiple(half(0), bits(66, 8 * slab + 4 * group, 4), 0.125f);
  }
};

// d, the indices' low bytes, the signs, the indices' upper 2 bits, then 4-bit scales.
struct IQ2_S : GridBlock<IQ2_S, BlockSize{256, 82, 16}, 1024, 8, kIq2> {
  INLINE void rearrange() {
    for (int at = 34; at < 66; at += 4) set_word(at, spread_bits(word(at)));
  }
  INLINE Ints index(unsigned run) const { return bits(2, 8 * run, 8) | bits(66, 2 * run, 2) << 8; }
  INLINE Ints signs(unsigned slab) const { return word(34 + 4 * slab); }
  INLINE Floats scale(unsigned slab, unsigned group) const {
    return odd_multiple(half(0), bits(74, 8 * slab + 4 * group, 4), 0.125f);
  }
};

// d, the indices of runs of 4, then for each slab a word of signs under a 4-bit scale.
struct IQ3_XXS : GridBlock<IQ3_XXS, BlockSize{256, 98, 32}, 256, 4, kIq3Xxs> {
  INLINE void rearrange() {
    for (int at = 66; at < kBytes; at += 4) set_word(at, spread_sevens(word(at)));
  }
  INLINE Ints index(unsigned run) const { return bits(2, 8 * run, 8); }
  INLINE Ints signs(unsigned slab) const { return with_eighths(word(66 + 4 * slab)); }
  INLINE Floats scale(unsigned slab, unsigned) const {
    return odd_multiple(half(0), bits(66 + 4 * slab, 28, 4), 0.25f);
  }
};

// d, the low bytes of the indices of runs of 4, their ninth bits, the signs, then 4-bit scales.
struct IQ3_S : GridBlock<IQ3_S, BlockSize{256, 110, 32}, 512, 4, kIq3S> {
  INLINE void rearrange() {
    for (int at = 74; at < 106; at += 4) set_word(at, spread_bits(word(at)));
  }
  INLINE Ints index(unsigned run) const { return bits(2, 8 * run, 8) | bits(66, run, 1) << 8; }
  INLINE Ints signs(unsigned slab) const { return word(74 + 4 * slab); }
  INLINE Floats scale(unsigned slab, unsigned) const {
    return odd_multiple(half(0), bits(106, 4 * slab, 4), 1);
  }
};

// d, the indices' low bytes, then 16 bits for each slab: the upper 3 of its four indices, a 3-bit
// scale, and the sign of the eighth.
struct IQ1_S : GridBlock<IQ1_S, BlockSize{256, 50, 32}, 2048, 8, kIq1> {
  INLINE Ints index(unsigned run) const {
    return bits(2, 8 * run, 8) | bits(34, run / 4 * 16 + run % 4 * 3, 3) << 8;
  }
  INLINE Ints signs(unsigned slab) const { return -bits(34, 16 * slab + 15, 1); }
  INLINE Floats scale(unsigned slab, unsigned) const {
    return odd_multiple(half(0), bits(34, 16 * slab + 12, 3), 0.125f);
  }
};

// The indices' low bytes; a nibble for each, with its upper 3 bits and the sign of its eighth; then
// four times 16 bits: four 3-bit scales under a nibble of d.
struct IQ1_M : GridBlock<IQ1_M, BlockSize{256, 56, 16, 0, 0}, 2048, 8, kIq1> {
  INLINE Ints index(unsigned run) const { return bits(0, 8 * run, 8) | bits(32, 4 * run, 3) << 8; }
  INLINE Ints signs(unsigned slab) const {
    Ints apart = bits(32, 16 * slab + 3, 13) & 0x1111;
    apart |= apart >> 3;
    return ((apart | apart >> 6) & 15) * 0x11111111;
  }
  INLINE Floats scale(unsigned slab, unsigned group) const {
    typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
    Ints d = bits(48, 12, 4) | bits(48, 28, 4) << 4 | bits(48, 44, 4) << 8 | bits(48, 60, 4) << 12;
    Halves halves = __builtin_convertvector(d, Halves);
    Ints stored = bits(48, slab / 2 * 16 + slab % 2 * 6 + 3 * group, 3);
    return odd_multiple(load_f16(&halves), stored, 0.125f);
  }
};

}  // namespace ferrule

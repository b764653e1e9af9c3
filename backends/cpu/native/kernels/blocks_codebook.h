// The block formats in which a nibble picks one of 16 levels. block.h explains the names.
#pragma once

#include "block.h"

namespace ferrule {

inline constexpr Codebook kNonLinear =
    biased({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 128);
// E2M1, doubled. The scales are halved to match.
constexpr Codebook kFp4 = biased({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 16);

// d, then 16 low and 16 high nibbles.
struct IQ4_NL : Block<BlockSize{32, 18, 32}, 8, 128> {
  static constexpr const Codebook& kBook = kNonLinear;

  INLINE Ints indices(unsigned, unsigned step) const {
    return in_bytes(2 + step % 4 * 4, step / 4 * 4, 4);
  }
  INLINE Ints codes(unsigned, unsigned step) const {
    return look_up(kBook.data(), indices(0, step));
  }
  INLINE Floats scale(unsigned, unsigned) const { return half(0); }
};

// d, the upper 2 bits of eight scales, their low 4, then each slab as in IQ4_NL.
struct IQ4_XS : Block<BlockSize{256, 136, 32, 0, 4}, 8, 128> {
  static constexpr const Codebook& kBook = kNonLinear;

  INLINE Ints indices(unsigned slab, unsigned step) const {
    return in_bytes(8 + 16 * slab + step % 4 * 4, step / 4 * 4, 4);
  }
  INLINE Ints codes(unsigned slab, unsigned step) const {
    return look_up(kBook.data(), indices(slab, step));
  }
  INLINE Floats scale(unsigned slab, unsigned) const {
    Ints high = shift_right(load_u16(data + 2 * kLanes) << 4, 2 * slab) & 48;
    return half(0) * to_floats((bits(4, 4 * slab, 4) | high) - 32);
  }
};

// An exponent biased by 127, then 16 low and 16 high nibbles.
struct MXFP4 : Block<BlockSize{32, 17, 32, 0, 1}, 5, 16> {
  INLINE Ints codes(unsigned, unsigned step) const {
    return look_up(kFp4.data(), in_bytes(1 + step % 4 * 4, step / 4 * 4, 4));
  }
  INLINE Floats scale(unsigned, unsigned) const {
    Ints exponent = load_i8(data) & 255;
    return Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

// Four unsigned E4M3 scales, then for each group 8 low and 8 high nibbles.
struct NVFP4 : Block<BlockSize{64, 36, 16, 0, 0}, 5, 16> {
  INLINE Ints codes(unsigned slab, unsigned step) const {
    int at = 4 + 16 * slab + step / 4 * 8 + step % 2 * 4;
    return look_up(kFp4.data(), in_bytes(at, step / 2 % 2 * 4, 4));
  }
  // GGUF reads the NaN, 0x7F, as zero, and ignores the sign bit of any other.
  INLINE Floats scale(unsigned slab, unsigned group) const {
    Ints stored = bits(0, 16 * slab + 8 * group, 8), magnitude = stored & 0x7F;
    Floats normal = Floats((magnitude << 20) + (119 << 23));
    return stored == 0x7F ? Floats{} : magnitude < 8 ? to_floats(magnitude) * 0x1p-10f : normal;
  }
};

}  // namespace ferrule

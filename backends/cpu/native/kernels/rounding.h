// Rounds tokens to int8 for products with a block format, each token by itself.
//
// A model's rows have a few values that dwarf the rest, and such a value sets the scale of its
// whole slab. So the two largest of each row are set aside and multiplied as floats. For about 3%
// more arithmetic, that cuts the KL divergence that rounding causes to a third.
#pragma once

#include <array>
#include <utility>

#include "block.h"
#include "format.h"

namespace ferrule {

constexpr int kChunkSlabs = 8;

// 32 activations of one token. The codes never reach -128.
struct Rounded {
  int8_t codes[kSlab];
  float scale;
  float sums[2];  // Of each group's rounded values: what its minimum is multiplied by.
  int32_t seeds[2];
};

struct Outlier {
  uint32_t column;
  float value;
};
using Outliers = std::array<Outlier, 2>;

// Activations are Rounded[chunk][token][kChunkSlabs], followed by Outliers[token].
INLINE Rounded* rounded_at(const Activations& x, uint64_t slab, int64_t token) {
  auto* all = reinterpret_cast<Rounded*>(x.data);
  return all + (slab / kChunkSlabs * x.tokens + token) * kChunkSlabs + slab % kChunkSlabs;
}

INLINE Outliers& outliers_of(const Activations& x, int64_t token) {
  return reinterpret_cast<Outliers*>(
      rounded_at(x, round_up(x.columns / kSlab, kChunkSlabs), 0))[token];
}

inline int64_t rounded_token_bytes(int64_t columns) {
  return round_up(columns / kSlab, kChunkSlabs) * sizeof(Rounded) + sizeof(Outliers);
}

inline void copy_rounded(const Activations& x, int64_t from, int64_t to) {
  for (int64_t slab = 0; slab < x.columns / kSlab; slab += kChunkSlabs)
    std::copy_n(rounded_at(x, slab, from), kChunkSlabs, rounded_at(x, slab, to));
  outliers_of(x, to) = outliers_of(x, from);
}

// Magnitudes are compared as integers, so that a NaN wins and reaches the result.
INLINE int32_t magnitude(float value) { return std::bit_cast<int32_t>(value) & 0x7FFFFFFF; }

template <class Sum, int Centre, int Groups>
void round_slab(const float* values, Rounded& rounded) {
  Ints peaks{};
  UNROLL for (int i = 0; i < kSlab; i += kLanes) {
    peaks = kLarger(peaks, load<Ints>(values + i) & 0x7FFFFFFF);
  }
  float peak = std::bit_cast<float>(reduce(peaks, kLarger));
  float inverse = peak > 1e-36f ? 127 / peak : 0;
  rounded.scale = peak * (1.f / 127);
  UNROLL for (int group = 0; group < Groups; ++group) {
    Ints sums{};
    UNROLL for (int i = group * kSlab / Groups; i < (group + 1) * kSlab / Groups; i += kLanes) {
      Ints codes = round_to_ints(load<Floats>(values + i) * inverse);
      store_i8(rounded.codes + i, codes);
      sums += codes;
    }
    auto four = fold(sums, kPlus);
    rounded.seeds[group] = Sum::seed(Centre, four[0] + four[1], four[2] + four[3]);
    rounded.sums[group] = rounded.scale * (four[0] + four[1] + four[2] + four[3]);
  }
}

// `Sum` is the Dot that will take the codes, in `Groups` groups to a slab.
template <class Sum, int Centre, int Groups>
void round_token(const float* row, int64_t token, const Activations& into) {
  uint32_t slabs = into.columns / kSlab;
  for (uint32_t slab = 0; slab < slabs; ++slab)
    round_slab<Sum, Centre, Groups>(row + slab * kSlab, *rounded_at(into, slab, token));
  Outliers& outliers = outliers_of(into, token);
  for (size_t found = 0; found < outliers.size(); ++found) {
    uint32_t widest = 0;
    for (int32_t slab = 0, most = 0; slab < int32_t(slabs); ++slab) {
      int32_t scale = magnitude(rounded_at(into, slab, token)->scale);
      if (scale > most) most = scale, widest = slab;
    }
    float rest[kSlab];
    std::copy_n(row + widest * kSlab, kSlab, rest);
    for (size_t earlier = 0; earlier < found; ++earlier)
      if (outliers[earlier].column / kSlab == widest) rest[outliers[earlier].column % kSlab] = 0;
    float* peak = std::ranges::max_element(rest, {}, [](float value) { return magnitude(value); });
    outliers[found] = {uint32_t(widest * kSlab + (peak - rest)), std::exchange(*peak, 0)};
    round_slab<Sum, Centre, Groups>(rest, *rounded_at(into, widest, token));
  }
}

}  // namespace ferrule

// Products with a block format: int8 activations, exact integer sums in each group, and one float
// multiply-add a group, in column order.
//
// Decode reads the packed panel straight into registers. Prefill unpacks a chunk of it once, and
// runs all the tokens past that. Both go through `tile`, so they give the same bits.
#pragma once

#include "strip.h"

namespace ferrule {

template <class F>
class IntProduct {
  // 5-bit codes with no zero of their own are centred too, or AVX2's 16-bit sums would overflow.
  static constexpr int kCentre = F::kBits == 5 ? 16 : F::kZero;
  static constexpr int kGroups = Strip<F>::kGroups, kGroupSteps = kSteps / kGroups;
  static constexpr int kChunk = 8;  // In slabs.
  using Sum = Dot<F::kHasCodebook ? 8 : F::kBits, kCentre>;

  // 32 activations of one token. The codes never reach -128.
  struct Rounded {
    int8_t codes[kSlab];
    float scale;
    float sum;  // Of the rounded values: what a slab's minimum is multiplied by.
    int32_t seeds[2];
  };

  // One slab of a panel, in each of its two forms. `v` picks a strip.
  struct Packed {
    Strips panel;
    int64_t slab;

    INLINE auto of(int v) const { return Strip<F>::slab(panel[v], slab); }
    INLINE auto codes(int step, int v) const { return Sum::prepare(of(v).codes(step)); }
    INLINE Floats scale(int group, int v) const { return of(v).scale(group); }
    INLINE Floats minimum(int v) const {
      if constexpr (kCentre == F::kZero) return of(v).minimum();
      return fma(of(v).scale(0), splat(float(kCentre - F::kZero)), of(v).minimum());
    }
  };

  struct Unpacked {
    typename Sum::Codes all_codes[kPanelVectors][kSteps];
    Floats scales[kPanelVectors][2];  // Each group's, or the one group's and then the minimum.

    INLINE auto codes(int step, int v) const { return all_codes[v][step]; }
    INLINE Floats scale(int group, int v) const { return scales[v][group]; }
    INLINE Floats minimum(int v) const { return scales[v][1]; }
  };
  static_assert(kChunk * sizeof(Unpacked) <= kUnpackedBytes && kGroups + F::kHasMinimum <= 2);

  static INLINE Rounded* chunk_of(const Activations& x, int64_t slab, int64_t token) {
    return reinterpret_cast<Rounded*>(x.data) + (slab / kChunk * x.tokens + token) * kChunk;
  }

  // One slab against Vectors * kLanes rows, from vector `first` on, and Tokens tokens.
  template <int Vectors, int Tokens, class Weights>
  static void tile(const Weights& w, int first, const Rounded* x, float* sums) {
    repeat<kGroups>([&](int group) {
      Sum dots[Tokens][Vectors];
      repeat<Tokens>([&](auto t) {
        Ints seeds = kCentre ? splat(x[t * kChunk].seeds[group]) : Ints{};
        repeat<Vectors>([&](auto v) { dots[t][v].start(seeds); });
      });
      repeat<kGroupSteps>([&](int within) {
        int step = group * kGroupSteps + within;
        repeat<Tokens>([&](auto t) {
          Ints four = splat(load<int32_t>(x[t * kChunk].codes + 4 * step));
          repeat<Vectors>([&](auto v) { dots[t][v].add(w.codes(step, first + v), four); });
        });
      });
      repeat<Vectors>([&](auto v) {
        Floats scale = w.scale(group, first + v), minimum{};
        if constexpr (F::kHasMinimum) minimum = w.minimum(first + v);
        repeat<Tokens>([&](auto t) {
          const Rounded& token = x[t * kChunk];
          float* at = sums + t * kPanelRows + (first + v) * kLanes;
          Floats sum = fma(to_floats(dots[t][v].total()), scale * token.scale, load<Floats>(at));
          if constexpr (F::kHasMinimum) sum = fma(minimum, splat(token.sum), sum);
          store(at, sum);
        });
      });
    });
  }

  static INLINE Packed stream(Strips panel, int64_t slab) {
    constexpr int kBytes = Strip<F>::kBlockBytes / Strip<F>::kSlabs;
    prefetch_ahead<kBytes>(panel.after(slab * kBytes));
    return {panel, slab};
  }

  static TILE void decode(Strips panel, const Activations& x, int64_t token, float* sums) {
    for (int64_t slab = 0; slab < x.columns / kSlab; ++slab) {
      Packed w = stream(panel, slab);
      constexpr int kVectors = std::min(kPanelVectors, 4);
      UNROLL for (int v = 0; v < kPanelVectors; v += kVectors) {
        tile<kVectors, 1>(w, v, chunk_of(x, slab, token) + slab % kChunk, sums);
      }
    }
  }

  static INLINE void unpack(Packed w, Unpacked& into) {
    for (int v = 0; v < kPanelVectors; ++v) {
      UNROLL for (int step = 0; step < kSteps; ++step) into.all_codes[v][step] = w.codes(step, v);
      UNROLL for (int group = 0; group < kGroups; ++group) into.scales[v][group] =
          w.scale(group, v);
      if constexpr (F::kHasMinimum) into.scales[v][1] = w.minimum(v);
    }
  }

  template <int Tokens>
  static TILE void prefill(const Unpacked* __restrict w, int slabs, const Rounded* __restrict x,
                           float* __restrict sums) {
    for (int slab = 0; slab < slabs; ++slab) {
      _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; v += Sum::kVectors) {
        asm volatile("" ::: "memory");  // Or GCC hoists the broadcasts, and spills them.
        tile<Sum::kVectors, Tokens>(w[slab], v, x + slab, sums);
      }
    }
  }

 public:
  static int64_t token_bytes(int64_t columns) {
    return round_up(columns / kSlab, kChunk) * sizeof(Rounded);
  }

  static void prepare(const float* row, int64_t token, const Activations& into) {
    for (int64_t slab = 0; slab < into.columns / kSlab; ++slab, row += kSlab) {
      Rounded& rounded = chunk_of(into, slab, token)[slab % kChunk];
      Ints peaks{};  // Compared as integers, so that a NaN wins and reaches the result.
      UNROLL for (int i = 0; i < kSlab; i += kLanes) {
        peaks = kLarger(peaks, load<Ints>(row + i) & 0x7FFFFFFF);
      }
      float peak = std::bit_cast<float>(reduce(peaks, kLarger));
      float inverse = peak > 1e-36f ? 127 / peak : 0;
      int32_t sum = 0;
      UNROLL for (int group = 0; group < kGroups; ++group) {
        Ints sums{};
        UNROLL for (int i = group * F::kGroup; i < (group + 1) * F::kGroup; i += kLanes) {
          Ints codes = round_to_ints(load<Floats>(row + i) * inverse);
          store_i8(rounded.codes + i, codes);
          sums += codes;
        }
        auto four = fold(sums, kPlus);
        rounded.seeds[group] = Sum::seed(four[0] + four[1], four[2] + four[3]);
        sum += four[0] + four[1] + four[2] + four[3];
      }
      rounded.scale = peak * (1.f / 127);
      rounded.sum = rounded.scale * sum;
    }
  }

  static void multiply(Strips panel, const Activations& x, int64_t first, int64_t count,
                       float* sums, uint8_t* scratch) {
    if (count == 1) return decode(panel, x, first, sums);
    auto* unpacked = reinterpret_cast<Unpacked*>(scratch);
    for (int64_t slab = 0; slab < x.columns / kSlab; slab += kChunk) {
      int slabs = std::min<int64_t>(kChunk, x.columns / kSlab - slab);
      for (int i = 0; i < slabs; ++i) unpack(stream(panel, slab + i), unpacked[i]);
      for (int64_t t = 0; t < count; t += kDotTokens) {
        with_constant<kDotTokens>(count - t, [&](auto tokens) {
          prefill<tokens>(unpacked, slabs, chunk_of(x, slab, first + t), sums + t * kPanelRows);
        });
      }
    }
  }
};

}  // namespace ferrule

// Products with a block format: int8 activations, exact integer sums in each group, and one float
// multiply-add a group, in column order.
//
// Decode reads the packed panel straight into registers. Prefill unpacks a chunk of it once, and
// runs all the tokens past that. Both go through `tile`, so they give the same bits.
#pragma once

#include "rounding.h"

namespace ferrule {

template <class F>
class IntProduct {
  // 5-bit codes with no zero of their own are centred too, or AVX2's 16-bit sums would overflow.
  static constexpr int kCentre = F::kBits == 5 ? 16 : F::kZero;
  static constexpr int kGroups = Strip<F>::kGroups, kGroupSteps = kSteps / kGroups;
  using Sum = Dot<F::kHasCodebook ? 8 : F::kBits, kCentre>;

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
  static_assert(kChunkSlabs * sizeof(Unpacked) <= kUnpackedBytes && kGroups + F::kHasMinimum <= 2);

  // One slab against Vectors * kLanes rows, from vector `first` on, and Tokens tokens.
  template <int Vectors, int Tokens, class Weights>
  static void tile(const Weights& w, int first, const Rounded* x, float* sums) {
    repeat<kGroups>([&](int group) {
      Sum dots[Tokens][Vectors];
      repeat<Tokens>([&](auto t) {
        Ints seeds = kCentre ? splat(x[t * kChunkSlabs].seeds[group]) : Ints{};
        repeat<Vectors>([&](auto v) { dots[t][v].start(seeds); });
      });
      repeat<kGroupSteps>([&](int within) {
        int step = group * kGroupSteps + within;
        repeat<Tokens>([&](auto t) {
          Ints four = splat(load<int32_t>(x[t * kChunkSlabs].codes + 4 * step));
          repeat<Vectors>([&](auto v) { dots[t][v].add(w.codes(step, first + v), four); });
        });
      });
      repeat<Vectors>([&](auto v) {
        Floats scale = w.scale(group, first + v), minimum{};
        if constexpr (F::kHasMinimum) minimum = w.minimum(first + v);
        repeat<Tokens>([&](auto t) {
          const Rounded& token = x[t * kChunkSlabs];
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
        tile<kVectors, 1>(w, v, rounded_at(x, slab, token), sums);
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
  static TILE void sweep(const Unpacked* __restrict w, int slabs, const Rounded* __restrict x,
                         float* __restrict sums) {
    for (int slab = 0; slab < slabs; ++slab) {
      _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; v += Sum::kVectors) {
        asm volatile("" ::: "memory");  // Or GCC hoists the broadcasts, and spills them.
        tile<Sum::kVectors, Tokens>(w[slab], v, x + slab, sums);
      }
    }
  }

  static void prefill(Strips panel, const Activations& x, int64_t first, int64_t count, float* sums,
                      Unpacked* unpacked) {
    for (int64_t slab = 0; slab < x.columns / kSlab; slab += kChunkSlabs) {
      int slabs = std::min<int64_t>(kChunkSlabs, x.columns / kSlab - slab);
      for (int i = 0; i < slabs; ++i) unpack(stream(panel, slab + i), unpacked[i]);
      for (int64_t t = 0; t < count; t += kDotTokens) {
        with_constant<kDotTokens>(count - t, [&](auto tokens) {
          sweep<tokens>(unpacked, slabs, rounded_at(x, slab, first + t), sums + t * kPanelRows);
        });
      }
    }
  }

 public:
  static constexpr auto prepare = round_token<Sum, F::kGroup>;

  static void multiply(Strips panel, const Activations& x, int64_t first, int64_t count,
                       float* sums, uint8_t* scratch) {
    if (count == 1) {
      decode(panel, x, first, sums);
    } else {
      prefill(panel, x, first, count, sums, reinterpret_cast<Unpacked*>(scratch));
    }
    for (int64_t t = 0; t < count; ++t, sums += kPanelRows) {
      for (auto [column, value] : outliers_of(x, first + t)) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Floats weights = Strip<F>::column(panel[v], column);
          store(sums + v * kLanes, fma(weights, splat(value), load<Floats>(sums + v * kLanes)));
        }
      }
    }
  }
};

}  // namespace ferrule

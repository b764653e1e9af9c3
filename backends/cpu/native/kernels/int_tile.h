// The arithmetic of a product with a block format: int8 activations, exact integer sums in each
// group, and one float multiply-add a group, in column order.
//
// It does not know the format, so that a few kernels serve all of them in prefill.
#pragma once

#include "rounding.h"

namespace ferrule {

template <class Sum, int Groups, bool HasMinimum>
struct IntTile {
  // One slab of a panel. `v` picks a strip.
  struct Unpacked {
    typename Sum::Codes steps[kPanelVectors][kSteps];
    Floats factors[kPanelVectors][Groups][1 + HasMinimum];

    INLINE auto codes(int step, int v) const { return steps[v][step]; }
    INLINE Floats scale(int group, int v) const { return factors[v][group][0]; }
    INLINE Floats minimum(int group, int v) const { return factors[v][group][1]; }
  };
  static_assert(kChunkSlabs * sizeof(Unpacked) <= kUnpackedBytes);

  // One slab against Vectors * kLanes rows, from vector `first` on, and Tokens tokens.
  template <int Vectors, int Tokens, class Weights>
  static void add(const Weights& w, int first, const Rounded* x, float* sums) {
    repeat<Groups>([&](int group) {
      Sum dots[Tokens][Vectors];
      repeat<Tokens>([&](auto t) {
        Ints seeds = splat(x[t * kChunkSlabs].seeds[group]);
        repeat<Vectors>([&](auto v) { dots[t][v].start(seeds); });
      });
      if constexpr (requires { Sum::kTakesGroups; }) {  // Its instructions span steps or tokens.
        int start = group * kSteps / Groups;
        Sum::template add_group<kSteps / Groups>(
            dots, [&](int step, int v) { return w.codes(start + step, first + v); },
            [&](int t) { return x[t * kChunkSlabs].codes + 4 * start; });
      } else {
        repeat<kSteps / Groups>([&](int within) {
          int step = group * kSteps / Groups + within;
          repeat<Tokens>([&](auto t) {
            Ints four = splat(load<int32_t>(x[t * kChunkSlabs].codes + 4 * step));
            repeat<Vectors>([&](auto v) { dots[t][v].add(w.codes(step, first + v), four); });
          });
        });
      }
      repeat<Vectors>([&](auto v) {
        Floats scale = w.scale(group, first + v), minimum{};
        if constexpr (HasMinimum) minimum = w.minimum(group, first + v);
        repeat<Tokens>([&](auto t) {
          const Rounded& token = x[t * kChunkSlabs];
          float* at = sums + t * kPanelRows + (first + v) * kLanes;
          Floats sum = fma(to_floats(dots[t][v].total()), scale * token.scale, load<Floats>(at));
          if constexpr (HasMinimum) sum = fma(minimum, splat(token.sums[group]), sum);
          store(at, sum);
        });
      });
    });
  }

  template <int Tokens>
  static TILE void sweep(const Unpacked* __restrict w, int slabs, const Rounded* __restrict x,
                         float* __restrict sums) {
    for (int slab = 0; slab < slabs; ++slab) {
      _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; v += Sum::kVectors) {
        asm volatile("" ::: "memory");  // Or GCC hoists the broadcasts, and spills them.
        add<Sum::kVectors, Tokens>(w[slab], v, x + slab, sums);
      }
    }
  }

  // Runs `count` tokens past one chunk. Meanwhile it asks for `bytes` of each strip of `ahead`, a
  // few lines at a time. All at once they would stall the core, and a few tokens would then take
  // the time of reading the weights plus that of the arithmetic, and not the greater of the two.
  __attribute__((noinline)) static void prefill(const Unpacked* w, int slabs, const Rounded* x,
                                                int64_t count, float* sums, Strips ahead,
                                                int bytes) {
    int pauses = slabs * std::min<int64_t>(divide_up(count, kDotTokens), 2);
    int share = divide_up(bytes, pauses), due = 0, asked = 0;
    for (int64_t t = 0; t < count; t += kDotTokens) {
      with_constant<kDotTokens>(count - t, [&](auto tokens) {
        for (int slab = 0, length; slab < slabs; slab += length) {
          length = due < bytes ? 1 : slabs - slab;
          for (due = std::min(due + share, bytes); asked < due; asked += 64)
            repeat<kPanelVectors>([&](auto v) { prefetch<2>(ahead[v] + asked); });
          sweep<tokens>(w + slab, length, x + t * kChunkSlabs + slab, sums + t * kPanelRows);
        }
      });
    }
  }
};

}  // namespace ferrule

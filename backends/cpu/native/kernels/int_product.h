// Products with a block format. Decode reads the packed panel straight into registers. Prefill
// unpacks a chunk of it once, and runs all the tokens past that. Both go through IntTile::add, so
// they give the same bits.
#pragma once

#include "int_tile.h"
#include "strip.h"

namespace ferrule {

#ifdef FERRULE_COMPACT  // Where speed matters little, this saves minutes of compiling.
constexpr bool kCompact = true;
#else
constexpr bool kCompact = false;
#endif

template <class F>
class IntProduct {
  // 5-bit codes with no zero of their own are centred too, or AVX2's 16-bit sums would overflow.
  static constexpr int kCentre = F::kBits == 5 ? 16 : F::kZero;
  static constexpr int kAhead = F::kSlabs > 1 ? Strip<F>::kBlockBytes : 0;
  static constexpr int kBytes = Strip<F>::kBlockBytes / F::kSlabs;  // Of a slab in a strip.
  using Sum = Dot<F::kBits>;
  using Tile = IntTile<Sum, F::kGroups, kHasMinimum<F>>;
  using Unpacked = typename Tile::Unpacked;
  static constexpr bool kByHalves = requires { Sum::template looked_up<F::kBook>(Ints{}); };

  // One slab of the strips from `first` on, where they lie.
  struct Packed {
    const F* blocks;
    int first;
    unsigned slab;

    INLINE const F& of(int v) const { return blocks[v - first]; }
    INLINE auto codes(int step, int v) const {
      if constexpr (kByHalves) {
        return Sum::template looked_up<F::kBook>(of(v).indices(slab, step));
      } else {
        return Sum::prepare(of(v).codes(slab, step), kCentre);
      }
    }
    INLINE Floats scale(int group, int v) const { return of(v).scale(slab, group); }
    INLINE Floats minimum(int group, int v) const {
      if constexpr (kCentre == F::kZero) return of(v).minimum(slab, group);
      return fma(scale(group, v), splat(float(kCentre - F::kZero)), of(v).minimum(slab, group));
    }
  };

  // Calls `body` with each slab of one block of a panel, `Vectors` strips at a time.
  template <int Vectors, bool Prefetches, class Body>
  static void each_slab(Strips panel, uint64_t index, const Body& body) {
    _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; v += Vectors) {
      F blocks[Vectors];
      repeat<Vectors>([&](auto i) {
        blocks[i].data = panel[v + i] + index * Strip<F>::kBlockBytes;
        blocks[i].fetch(0, F::kSlabs * kSteps);
      });
      auto each = [&](unsigned slab) {
        repeat<Vectors * Prefetches>(
            [&](auto i) { prefetch_ahead<kBytes>(blocks[i].data + kAhead + slab * kBytes); });
        body(Packed{blocks, v, slab});
      };
      if constexpr (F::kUnrolls && !kByHalves && !kCompact) {
        repeat<F::kSlabs>(each);
      } else {
        _Pragma("GCC unroll 1") for (unsigned slab = 0; slab < F::kSlabs; ++slab) each(slab);
      }
    }
  }

  static TILE void decode(Strips panel, Activations x, int64_t token, float* sums) {
    alignas(64) float running[kPanelRows] = {};
    for (int64_t block = 0; block < x.columns / F::kValues; ++block) {
      const Rounded* rounded = rounded_at(x, block * F::kSlabs, token);
      each_slab<kDecodeVectors, true>(panel, block, [&](Packed w) {
        Tile::template add<kDecodeVectors, 1>(w, w.first, rounded + w.slab, running);
      });
    }
    std::memcpy(sums, running, sizeof running);
  }

  static TILE void unpack(Strips panel, int64_t first, int slabs, Unpacked* __restrict chunk) {
    for (int64_t block = first / F::kSlabs; block < (first + slabs) / F::kSlabs; ++block) {
      each_slab<1, false>(panel, block, [&](Packed w) {
        Unpacked& into = chunk[block * F::kSlabs + w.slab - first];
        int v = w.first;
        UNROLL for (int step = 0; step < kSteps; ++step) into.steps[v][step] = w.codes(step, v);
        UNROLL for (int group = 0; group < F::kGroups; ++group) {
          into.factors[v][group][0] = w.scale(group, v);
          if constexpr (kHasMinimum<F>) into.factors[v][group][1] = w.minimum(group, v);
        }
      });
    }
  }

 public:
  static constexpr auto prepare = round_token<Sum, kCentre, F::kGroups>;

  static void multiply(Strips panel, const Activations& x, int64_t first, int64_t count,
                       float* sums, uint8_t* scratch) {
    if (count == 1) {
      decode(panel, x, first, sums);
    } else {
      auto* chunk = reinterpret_cast<Unpacked*>(scratch);
      for (int64_t slab = 0; slab < x.columns / kSlab; slab += kChunkSlabs) {
        int slabs = std::min<int64_t>(kChunkSlabs, x.columns / kSlab - slab);
        unpack(panel, slab, slabs, chunk);
        Strips ahead = panel.after((slab + 2 * kChunkSlabs) * kBytes);
        Tile::prefill(chunk, slabs, rounded_at(x, slab, first), count, sums, ahead, slabs * kBytes);
      }
    }
    for (int64_t t = 0; t < count; ++t, sums += kPanelRows) {
      for (auto [column, value] : outliers_of(x, first + t)) {
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats weights = Strip<F>::column(panel[v], column);
          store(sums + v * kLanes, fma(weights, splat(value), load<Floats>(sums + v * kLanes)));
        }
      }
    }
  }
};

}  // namespace ferrule

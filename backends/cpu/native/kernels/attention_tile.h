// Attention of a few queries over one segment of keys.
//
// Keys are staged as floats, a key to a lane, so a score is one chain of multiply-adds along the
// head and needs no horizontal sum. Scores are in powers of 2, not of e.
//
// Segments are cut by absolute position. Each gives a query a Partial of its own, and Partials are
// merged in order. Within a segment, a key that a query cannot see adds an exact zero. So a result
// does not depend on which queries share a tile, nor on which thread had which segment.
#pragma once

#include <cmath>

#include "plain.h"

namespace ferrule {

constexpr int kSegment = 128;
constexpr int kTileVectors = 4, kTileKeys = kTileVectors * kLanes;

// 2^x for x <= 0, to about 2e-7. It is exactly 1 at 0, and 0 from -127 down.
INLINE Floats exp2_below_one(Floats x) {
  constexpr float kBiased = kRounder + 127;
  x = max(splat(-127.f), x);  // In this order a NaN stays.
  Floats whole = x + kBiased;
  return exp2_near_zero(x - (whole - kBiased)) * Floats(Ints(whole) << 23);
}

// A softmax over some keys, not yet divided: one cache line, followed by the mix of the values.
struct alignas(64) Partial {
  float peak;   // The largest score.
  float total;  // Of 2^(score - peak); 0 if no key was seen.

  static int64_t bytes(int64_t width) {
    return sizeof(Partial) + round_up(width, 16) * sizeof(float);
  }
  float* mixed() { return reinterpret_cast<float*>(this + 1); }

  bool has_nan(int64_t width) {
    Floats sum{};
    for (int64_t i = 0; i < width; i += kLanes) sum += load<Floats>(mixed() + i);
    return std::isnan(reduce(sum, kPlus));
  }

  void merge(Partial& later, int64_t width) {
    if (later.total == 0) return;
    if (total == 0) return void(std::memcpy(this, &later, bytes(width)));
    float top = std::max(peak, later.peak);
    Floats factors = exp2_below_one(Floats{peak - top, later.peak - top});
    for (int64_t i = 0; i < width; i += kLanes)
      store(mixed() + i, fma(load<Floats>(later.mixed() + i), splat(factors[1]),
                             load<Floats>(mixed() + i) * factors[0]));
    total = total * factors[0] + later.total * factors[1];
    peak = top;
  }
};

struct Partials {
  uint8_t* first;
  int64_t stride;

  Partial& operator[](int64_t i) const { return *reinterpret_cast<Partial*>(first + i * stride); }
  Partials from(int64_t i) const { return {first + i * stride, stride}; }
};

struct Query {
  const float* values;
  int first, end;  // The keys that it sees, counted from the start of the segment.

  bool blind() const { return first >= end; }
};

// One head's keys or values in a segment, and the rows that will be read after them. A page keeps
// only a few kilobytes of a head together, too few for the hardware's prefetcher.
struct Rows {
  const uint8_t *const *at, *const *next;
  int64_t width, next_bytes;

  INLINE void prefetch_next(int64_t key) const {
    for (int64_t byte = 0; byte < next_bytes; byte += 64) prefetch<2>(next[key] + byte);
  }
};

using Scores = float[kSegment];

// Fills staged[column][kTileKeys] with the keys from `first` on. It asks for the next rows a few at
// a time. A burst would stall the core, and add the time of the reading to that of the arithmetic.
template <class F>
TILE void stage_keys(Rows keys, int64_t first, float* __restrict staged) {
  for (int64_t key = 0; key < kTileKeys; key += kLanes) {
    const uint8_t* const* rows = keys.at + first + key;
    int64_t at = 0, asked = 0;
    auto ask = [&](int64_t count) {
      for (int64_t due = std::min<int64_t>(asked + count, kLanes); asked < due; ++asked)
        keys.prefetch_next(first + key + asked);
    };
    auto put = [&](int64_t i, Floats column) {
      store(staged + (at + i) * kTileKeys + key, column);
    };
    auto turn = [&](int64_t count) {
      Floats square[kLanes];
      repeat<kLanes>([&](auto i) { square[i] = vector_some<F>(rows[i], at, count); });
      transpose(square);
      repeat<kLanes>([&](auto i) { put(i, square[i]); });
    };
#ifdef FERRULE_TURNS_HALVES
    for (; std::is_same_v<F, F16> && at + 16 <= keys.width; at += 16) {
      ask(2);
      each_column_of_halves(rows, 2 * at, put);
    }
#endif
    for (; at + kLanes <= keys.width; at += kLanes) ask(kLanes * kLanes / 64), turn(kLanes);
    if (at < keys.width) turn(keys.width - at);
    ask(kLanes);
  }
}

// Fills staged[key][width, in whole vectors].
template <class F>
TILE void stage_values(Rows values, int first, int end, float* __restrict staged) {
  int64_t stride = round_up(values.width, kLanes);
  for (int key = first; key < end; ++key) {
    values.prefetch_next(key);
    for (int64_t at = 0; at < values.width; at += kLanes)
      store(staged + key * stride + at, vector_some<F>(values.at[key], at, values.width - at));
  }
}

// Scores the staged keys, which start at `first`.
template <int Queries>
TILE void score_keys(const float* staged, int64_t width, float scale, const Query* queries,
                     int first, Scores* scores) {
  Floats sums[Queries][kTileVectors] = {};
  for (int64_t at = 0; at < width; ++at, staged += kTileKeys) {
    repeat<kTileVectors>([&](auto v) {
      repeat<Queries>([&](auto q) {
        sums[q][v] =
            fma(load<Floats>(staged + v * kLanes), splat(queries[q].values[at]), sums[q][v]);
      });
    });
  }
  repeat<Queries>([&](auto q) {
    repeat<kTileVectors>(
        [&](auto v) { store(scores[q] + first + v * kLanes, sums[q][v] * scale); });
  });
}

#ifdef FERRULE_TURNS_HALVES
// Stages and scores f16 keys at once, so that a lone query is never busy without asking for more.
inline TILE void score_unstaged(Rows keys, float scale, const float* query, int64_t first,
                                float* scores) {
  Floats sums[kTileVectors] = {};
  int64_t share = divide_up(kLanes, keys.width / 16), asked = first, last = first + kTileKeys;
  for (int64_t at = 0; at < keys.width; at += 16, query += 16) {
    _Pragma("GCC unroll 1") for (int64_t v = 0; v < kTileVectors; ++v) {
      for (int64_t due = std::min(asked + share, last); asked < due; ++asked)
        keys.prefetch_next(asked);
      Floats sum = sums[v];
      each_column_of_halves(keys.at + first + v * kLanes, 2 * at,
                            [&](int i, Floats column) { sum = fma(column, splat(query[i]), sum); });
      sums[v] = sum;
    }
  }
  for (int v = 0; v < kTileVectors; ++v) store(scores + first + v * kLanes, sums[v] * scale);
}
#endif

// Turns the scores that a query sees into weights, and the others from `first` to `end` into zeros.
inline void soften(const Query& query, int first, int end, float* scores, Partial& result) {
  first = first / kLanes * kLanes;
  end = round_up(end, kLanes);
  if (query.blind()) {
    result.total = 0;
    return std::fill(scores + first, scores + end, 0.f);
  }
  std::fill(scores + first, scores + query.first, -INFINITY);
  std::fill(scores + query.end, scores + end, -INFINITY);
  Floats peaks = splat(-INFINITY), totals{};
  for (int key = first; key < end; key += kLanes) peaks = max(peaks, load<Floats>(scores + key));
  float peak = reduce(peaks, kLarger);
  for (int key = first; key < end; key += kLanes) {
    Floats weights = exp2_below_one(load<Floats>(scores + key) - peak);
    store(scores + key, weights);
    totals += weights;
  }
  result.peak = peak;
  result.total = reduce(totals, kPlus);
}

// Mixes Vectors * kLanes columns of the values, from `at` on, of which the last has `count` lanes.
template <class F, int Queries, int Vectors>
void mix_columns(Rows values, int first, int end, const Scores* weights, Partials results,
                 int64_t at, int64_t count) {
  Floats sums[Queries][Vectors] = {};
  for (int64_t key = first; key < end; ++key) {
    values.prefetch_next(key);
    repeat<Vectors>([&](auto v) {
      Floats some = vector_some<F>(values.at[key], at + v * kLanes, count);
      repeat<Queries>([&](auto q) { sums[q][v] = fma(some, splat(weights[q][key]), sums[q][v]); });
    });
  }
  repeat<Queries>([&](auto q) {
    repeat<Vectors>([&](auto v) { store(results[q].mixed() + at + v * kLanes, sums[q][v]); });
  });
}

template <class F, int Queries>
TILE void mix_values(Rows values, int first, int end, const Scores* weights, Partials results) {
  int64_t at = 0, width = values.width;
  if constexpr (Queries == 1) {  // It has the registers for twice as many chains.
    for (; at + 2 * kTileKeys <= width; at += 2 * kTileKeys, values.next_bytes = 0)
      mix_columns<F, 1, 2 * kTileVectors>(values, first, end, weights, results, at, kLanes);
  }
  for (; at + kTileKeys <= width; at += kTileKeys, values.next_bytes = 0)
    mix_columns<F, Queries, kTileVectors>(values, first, end, weights, results, at, kLanes);
  for (; at < width; at += kLanes, values.next_bytes = 0)
    mix_columns<F, Queries, 1>(values, first, end, weights, results, at, width - at);
}

}  // namespace ferrule

// Attention of a few queries over one segment of keys, read where they lie in the cache.
//
// Segments are cut by absolute position. Each gives a query a Partial of its own, and Partials are
// merged in order. Within a segment, a key that a query cannot see adds an exact zero. So a result
// does not depend on which queries share a tile, nor on which thread had which segment.
#pragma once

#include <cmath>

#include "plain.h"

namespace ferrule {

constexpr int kSegment = 128;

// A softmax over some keys, not yet divided: one cache line, followed by the mix of the values.
struct alignas(64) Partial {
  float peak;   // The largest score.
  float total;  // Of e^(score - peak); 0 if no key was seen.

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
    Floats factors = exp(Floats{peak - top, later.peak - top});
    for (int64_t i = 0; i < width; i += kLanes)
      store(mixed() + i, fma(load<Floats>(later.mixed() + i), splat(factors[1]),
                             load<Floats>(mixed() + i) * factors[0]));
    total = total * factors[0] + later.total * factors[1];
    peak = top;
  }
};

struct Query {
  const float* values;
  int first, end;  // The keys that it sees, counted from the start of the segment.
  Partial* result;
};

// The cached rows of one head. Entries that no query sees repeat one that some query does.
struct Segment {
  const uint8_t *keys[kSegment], *values[kSegment];
  int64_t key_width, value_width, key_bytes, value_bytes;
  float scale;

  // Asks for the rows in an order that keeps several runs of memory going at once.
  INLINE void prefetch(int first, int end) const {
    for (int i = 0; i < kSegment; ++i) {
      int key = i % 4 * (kSegment / 4) + i / 4;
      if (key < first || key >= end) continue;
      for (int64_t at = 0; at < key_bytes; at += 64) __builtin_prefetch(keys[key] + at, 0, 2);
      for (int64_t at = 0; at < value_bytes; at += 64) __builtin_prefetch(values[key] + at, 0, 2);
    }
  }
};

using Scores = float[kSegment];

// Lanes run along the head, so each score is summed the same way in a tile of any size.
// A Ragged head ends inside a vector.
template <class F, int Queries, bool Ragged>
TILE void score_keys(const Segment& segment, const Query* queries, int first, int end,
                     Scores* scores) {
  int64_t width = segment.key_width;
  for (int key = first / 4 * 4; key < end; key += 4) {
    Floats sums[Queries][4] = {};
    auto step = [&](int64_t at, int64_t count) {
      repeat<4>([&](auto k) {
        Floats values = vector_some<F>(segment.keys[key + k], at, count);
        repeat<Queries>([&](auto q) {
          sums[q][k] = fma(values, load_some(queries[q].values + at, count), sums[q][k]);
        });
      });
    };
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) step(at, kLanes);
    if constexpr (Ragged) step(at, width - at);
    repeat<Queries>([&](auto q) {
      store(scores[q] + key,
            sum_each(sums[q][0], sums[q][1], sums[q][2], sums[q][3]) * segment.scale);
    });
  }
}

// Turns the scores that a query sees into weights, and the others from `first` to `end` into zeros.
inline void soften(const Query& query, int first, int end, float* scores) {
  first = first / kLanes * kLanes;
  end = round_up(end, kLanes);
  if (query.first >= query.end) {
    query.result->total = 0;
    return std::fill(scores + first, scores + end, 0.f);
  }
  std::fill(scores + first, scores + query.first, -INFINITY);
  std::fill(scores + query.end, scores + end, -INFINITY);
  Floats peaks = splat(-INFINITY), totals{};
  for (int key = first; key < end; key += kLanes) peaks = max(peaks, load<Floats>(scores + key));
  float peak = reduce(peaks, kLarger);
  for (int key = first; key < end; key += kLanes) {
    Floats weights = exp(load<Floats>(scores + key) - peak);
    store(scores + key, weights);
    totals += weights;
  }
  query.result->peak = peak;
  query.result->total = reduce(totals, kPlus);
}

// Mixes Vectors * kLanes columns of the values, from `at` on, of which the last has `count` lanes.
template <class F, int Queries, int Vectors>
void mix_columns(const Segment& segment, const Query* queries, int first, int end,
                 const Scores* weights, int64_t at, int64_t count) {
  Floats sums[Queries][Vectors] = {};
  for (int key = first; key < end; ++key) {
    repeat<Vectors>([&](auto v) {
      Floats values = vector_some<F>(segment.values[key], at + v * kLanes, count);
      repeat<Queries>(
          [&](auto q) { sums[q][v] = fma(values, splat(weights[q][key]), sums[q][v]); });
    });
  }
  repeat<Queries>([&](auto q) {
    repeat<Vectors>(
        [&](auto v) { store(queries[q].result->mixed() + at + v * kLanes, sums[q][v]); });
  });
}

template <class F, int Queries>
TILE void mix_values(const Segment& segment, const Query* queries, int first, int end,
                     const Scores* weights) {
  int64_t at = 0, width = segment.value_width;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes)
    mix_columns<F, Queries, 4>(segment, queries, first, end, weights, at, kLanes);
  for (; at < width; at += kLanes)
    mix_columns<F, Queries, 1>(segment, queries, first, end, weights, at, width - at);
}

}  // namespace ferrule

// Flash attention by one sub-group, for QUERIES queries of one KV head, LANES keys at a time. For
// the scores a lane takes a whole key, so they need no sum across lanes. For the values it takes
// four columns of every SPAN, and each key's weight is broadcast to all.
#include "paging.h"
#include "rows.hpp"

#define SPAN 64u
#define QUADS 8u  // That a lane has registers for: QUERIES times the spans of a value, at most.
#define MOST_AHEAD 4u

#define EACH(i, most, wanted) _Pragma("unroll") for (uint i = 0u; i < most; ++i) if (wanted)
#define EACH_QUERY(r) EACH(r, QUADS, r < QUERIES)
#define EACH_SPAN(s) EACH(s, QUADS, (s * SPAN) < VALUE_WIDTH)
#define EACH_AHEAD(a) EACH(a, MOST_AHEAD, a < ahead)

struct Query {
  uint row;         // Of q and of y.
  uint start, end;  // The keys that it sees.
  float peak;       // Its largest score so far.
  float total;      // This lane's share of its sum of weights.
  Four mixed[QUADS];
};

using Queries = Query[QUADS];

FUNCTION constexpr bool has_room(uint r, uint s) { return (r + 1u) * (s + 1u) <= QUADS; }
FUNCTION uint own_column(uint s) { return s * SPAN + 4u * lane_id(); }

FUNCTION void begin(Query& query, uint row, Sight sight) {
  query = {row, sight.start, sight.end, LOWEST, 0.0f, {}};
}

// The pool row of this lane's key. One that is not seen may be anywhere, so a seen one stands in.
FUNCTION uint own_key(const Paging& paging, Sight sight, uint kv_head, uint first) {
  uint key = least(most(first + lane_id(), sight.start), sight.end - 1u);
  return row_of_key(paging, sight.sequence, kv_head, key);
}

// Takes the keys from `first`. `key(column)` gives eight values of this lane's key, and
// `value(j, column)` four of the jth value. `ahead` of those loads are in flight together, and a
// key's width is a multiple of that many.
template <class Key, class Value>
FUNCTION void take_keys(Queries& queries, In q, float scale, uint first, uint ahead, Key key,
                        Value value) {
  float weights[QUADS] = {};
#pragma unroll 1
  for (uint start = 0u; start < KEY_WIDTH; start += 8u * ahead) {
    EACH_AHEAD(a) {
      uint column = start + 8u * a;
      Eight own = key(column);
      EACH_QUERY(r) {
        Eight eight = load_row<8>(floats(q), queries[r].row, column, KEY_WIDTH, KEY_WIDTH % 8u);
        weights[r] = add_dot(weights[r], eight, own);
      }
    }
  }
  EACH_QUERY(r) {
    Query& query = queries[r];
    bool seen = first + lane_id() - query.start < query.end - query.start;
    float score = seen ? weights[r] * scale : LOWEST;
    float peak = fmax(query.peak, sycl::reduce_over_group(lanes(), score, sycl::maximum<float>()));
    float fade = exp(query.peak - peak);
    weights[r] = seen ? exp(score - peak) : 0.0f;
    query.peak = peak;
    query.total = sycl::fma(query.total, fade, weights[r]);
    EACH_SPAN(s) if (has_room(r, s)) query.mixed[s] *= fade;
  }
#pragma unroll 1
  for (uint start = 0u; start < LANES; start += ahead) {
    EACH_AHEAD(a) {
      uint j = start + a;
      Four quads[QUADS];
      EACH_SPAN(s) quads[s] = value(j, own_column(s) < VALUE_WIDTH ? own_column(s) : 0u);
      EACH_QUERY(r) {
        float weight = sycl::group_broadcast(lanes(), weights[r], j);
        EACH_SPAN(s) if (has_room(r, s)) {
          Four& mixed = queries[r].mixed[s];
#pragma unroll
          for (uint i = 0u; i < 4u; ++i) {
            // With no weight, the value may be infinite and for another query's eyes.
            mixed[i] = weight == 0.0f ? mixed[i] : sycl::fma(weight, quads[s][i], mixed[i]);
          }
        }
      }
    }
  }
}

// Query r's sums, times `factor`, as a row of `out`.
FUNCTION void store_mixed(Out out, uint row, const Queries& queries, uint r, float factor) {
  EACH_SPAN(s) if (has_room(r, s) && own_column(s) < VALUE_WIDTH) {
    Four quad = queries[r].mixed[s] * factor;
    uint at = row * VALUE_WIDTH + own_column(s);
    if (VALUE_WIDTH % 4u == 0u) {
      store_four(out, at / 4u, quad, 0u);
      continue;
    }
#pragma unroll
    for (uint i = 0u; i < 4u; ++i) {
      if (own_column(s) + i < VALUE_WIDTH) store_float(out, at + i, quad[i]);
    }
  }
}

// A query that saw nothing gives zeros.
FUNCTION float normalizer(const Query& query, float total, In sinks, uint sink_count) {
  return total == 0.0f ? 0.0f : 1.0f / with_sink(sinks, sink_count, query.row, query.peak, total);
}

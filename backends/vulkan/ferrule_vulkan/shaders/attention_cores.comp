// Flash attention for prompts, on matrix cores. A row is one query head of one token. Each of four
// subgroups keeps M rows' queries and sums in registers, and all share each tile of 32 keys.
#include "cooperative.glsl"
#include "paging.h"
#include "pieces.glsl"

#define WORKERS 4u  // Subgroups.
#define KEYS 32u

const uint ROWS = WORKERS * M;
const uint LANES = THREADS / ROWS;  // Threads that share a row's softmax: 1, 2 or 4.
const uint OWN_EIGHTS = KEYS / 8u / LANES;

// Each row in shared memory has a spare 16 bytes, which keep its neighbours on other banks.
const uint SCORE_STRIDE = KEYS / 4u + 1u, WEIGHT_STRIDE = KEYS / 8u + 1u;
const uint STRIDE = (KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH) / 8u + 1u;

shared uvec4 cached[KEYS * STRIDE];  // The tile's keys, and then its values.
shared vec4 scores[ROWS * SCORE_STRIDE];
shared uvec4 weights[ROWS * WEIGHT_STRIDE];
shared float fades[ROWS];
shared Sight sights[ROWS];

Paging paging;
Left queries[(KEY_WIDTH + K - 1u) / K];
Sums mixed[(VALUE_WIDTH + N - 1u) / N];
uint kv_head, first_row;

uint own_row() { return thread_id() / LANES; }

// Where a row of the tile is in q and y.
uint place_of(uint row) {
  return ((first_row + row) / group * kv_heads + kv_head) * group + (first_row + row) % group;
}

void load_queries() {
  uint place = place_of(min(own_row(), tokens * group - first_row - 1u));
  [[unroll]] for (uint k = 0u; k < KEY_WIDTH / K; ++k) {
    for (uint i = thread_id() % LANES; i < K / 8u; i += LANES) {
      uint at = (place * KEY_WIDTH + k * K) / 4u + 2u * i;
      weights[own_row() * WEIGHT_STRIDE + i] =
          as_halves(as_float(load4(q, at)) * scale, as_float(load4(q, at + 1u)) * scale);
    }
    subgroup_sync();
    load_left(queries[k], weights, gl_SubgroupID * M * WEIGHT_STRIDE, WEIGHT_STRIDE, BY_ROWS);
    subgroup_sync();
  }
}

// Keys past the end repeat the last, since what is there may be anything.
void stage(Values pool, uint width, Sight span, uint first) {
  barrier();
  for (uint i = thread_id(); i < KEYS * width / 8u; i += THREADS) {
    uint key = min(first + i / (width / 8u), span.end - 1u), column = i % (width / 8u) * 8u;
    uint row = row_of_key(paging, span.sequence, kv_head, key);
    Group piece = pooled(load_piece(pool, row, column, width, false), pool.format);
    cached[i / (width / 8u) * STRIDE + column / 8u] =
        piece_halves(piece, pool.format, false, quad_at(pool.format, column));
  }
  barrier();
}

void score() {
  [[dont_unroll]] for (uint n = 0u; n < KEYS; n += N) {
    Sums sums = Sums(0.0);
    [[unroll]] for (uint k = 0u; k < KEY_WIDTH / K; ++k) {
      Right keys_tile;
      load_right(keys_tile, cached, n * STRIDE + k * K / 8u, STRIDE, BY_COLUMNS);
      sums = coopMatMulAdd(queries[k], keys_tile, sums);
    }
    coopMatStore(sums, scores, gl_SubgroupID * M * SCORE_STRIDE + n / 4u, SCORE_STRIDE, BY_ROWS);
  }
  subgroup_sync();
}

// Multiplies each row of the sums by its thread's factor.
void fade(float factor) {
  if (thread_id() % LANES == 0u) fades[own_row()] = factor;
  subgroup_sync();
  Sums factors;
  load_sums(factors, fades, gl_SubgroupID * M, 0u, BY_COLUMNS);
  [[unroll]] for (uint n = 0u; n < VALUE_WIDTH / N; ++n)
    mixed[n] = each_times(mixed[n], factors);
  subgroup_sync();
}

// Turns this thread's scores into weights. `total` is its own share of the row's.
void weigh(Sight sight, uint first, inout float peak, inout float total) {
  uint eight = thread_id() % LANES * OWN_EIGHTS;
  vec4 own[2u * OWN_EIGHTS];
  float highest = peak;
  [[unroll]] for (uint i = 0u; i < 2u * OWN_EIGHTS; ++i) {
    uvec4 at = first + 8u * eight + 4u * i + uvec4(0u, 1u, 2u, 3u);
    bvec4 seen = lessThan(at - sight.start, uvec4(sight.end - sight.start));
    own[i] = mix(vec4(LOWEST), scores[own_row() * SCORE_STRIDE + 2u * eight + i], seen);
    highest = max(max(highest, own[i].x), max(max(own[i].y, own[i].z), own[i].w));
  }
  [[unroll]] for (uint reach = 1u; reach < LANES; reach *= 2u) {
    highest = max(highest, subgroupShuffleXor(highest, reach));
  }
  float factor = exp(peak - highest);
  peak = highest;
  total *= factor;
  [[unroll]] for (uint i = 0u; i < 2u * OWN_EIGHTS; ++i) {
    own[i] = mix(exp(own[i] - peak), vec4(0.0), equal(own[i], vec4(LOWEST)));
    total += own[i].x + own[i].y + own[i].z + own[i].w;
  }
  [[unroll]] for (uint i = 0u; i < OWN_EIGHTS; ++i) {
    weights[own_row() * WEIGHT_STRIDE + eight + i] = as_halves(own[2u * i], own[2u * i + 1u]);
  }
  fade(factor);
}

void add_values() {
  [[dont_unroll]] for (uint k = 0u; k < KEYS; k += K) {
    Left left;
    load_left(left, weights, gl_SubgroupID * M * WEIGHT_STRIDE + k / 8u, WEIGHT_STRIDE, BY_ROWS);
    [[unroll]] for (uint n = 0u; n < VALUE_WIDTH / N; ++n) {
      Right right;
      load_right(right, cached, k * STRIDE + n * N / 8u, STRIDE, BY_ROWS);
      mixed[n] = coopMatMulAdd(left, right, mixed[n]);
    }
  }
}

void write_out(bool mine, float peak, float total) {
  [[unroll]] for (uint reach = 1u; reach < LANES; reach *= 2u) {
    total += subgroupShuffleXor(total, reach);
  }
  total = with_sink(sinks, sink_count, place_of(own_row()), peak, total);
  [[dont_unroll]] for (uint n = 0u; n < VALUE_WIDTH / N; ++n) {
    Sums picked = mixed[0];
    [[unroll]] for (uint j = 1u; j < VALUE_WIDTH / N; ++j) {
      if (j == n) picked = mixed[j];
    }
    coopMatStore(picked, scores, gl_SubgroupID * M * SCORE_STRIDE, SCORE_STRIDE, BY_ROWS);
    subgroup_sync();
    for (uint i = thread_id() % LANES; mine && i < N / 4u; i += LANES) {
      vec4 quad = scores[own_row() * SCORE_STRIDE + i] / total;
      store_quad(y, place_of(own_row()), n * N / 4u + i, VALUE_WIDTH, quad);
    }
    subgroup_sync();
  }
}

// Rows `from` to `to`, which between them see every key of `span`.
void attend(Sight span, uint from, uint to) {
  bool mine = from <= own_row() && own_row() < to;
  Sight sight = mine ? sights[own_row()] : blind();
  float peak = LOWEST, total = 0.0;
  [[unroll]] for (uint n = 0u; n < VALUE_WIDTH / N; ++n)
    mixed[n] = Sums(0.0);
  for (uint first = span.start; first < span.end; first += KEYS) {
    stage(keys, KEY_WIDTH, span, first);
    score();
    weigh(sight, first, peak, total);
    stage(values, VALUE_WIDTH, span, first);
    add_values();
  }
  write_out(mine, peak, total);
}

// Lone tokens are left to the other attention shader.
KERNEL attention_cores(In q, In sequences, In positions, In ends, In page_table, Values keys,
                       Values values, In sinks, Out y, Fault fault, Constant KEY_WIDTH,
                       Constant VALUE_WIDTH, Constant PAGE_SIZE, Constant M, Constant N, Constant K,
                       uint sink_count, uint kv_heads, uint group, uint table_width, uint window,
                       float scale, Size tokens, Size sequence_count, Size pages) {
  READ_PAGING(paging);
  // The last tokens see the most keys, so they start first.
  uint tiles = (tokens * group + ROWS - 1u) / ROWS;
  if (group_id() >= tiles * kv_heads) return;
  kv_head = group_id() % kv_heads;
  first_row = (tiles - 1u - group_id() / kv_heads) * ROWS;
  uint token = (first_row + own_row()) / group;
  if (thread_id() % LANES == 0u) {
    bool mine = token < tokens && !is_lone(paging, token);
    Sight sight = mine ? sight_of(paging, token) : blind();
    sights[own_row()] = sight;
    for (uint i = 0u; mine && sight.end == 0u && i < VALUE_WIDTH; ++i) {
      store(y, place_of(own_row()) * VALUE_WIDTH + i, 0u);
    }
  }
  load_queries();
  barrier();
  for (uint from = 0u, to; from < ROWS; from = to) {
    Sight span = sights[from];
    for (to = from + 1u; to < ROWS && span.end != 0u && adjoins(span, sights[to]); ++to) {
      span = widened(span, sights[to]);
    }
    if (span.end != 0u) attend(span, from, to);
  }
}

// Flash attention for prompts, on tensor cores. A row is one query head of one token. A warp keeps
// 16 rows' scores and sums in registers, and the block shares each tile of keys and of values. Past
// 128 columns, several warps take the same rows and share the columns out. Heads may be narrower
// than WIDTH.
#include "paging.h"
#include "pieces.cuh"

#define WARP_ROWS 16u
#define WARP_COLUMNS 128u

constexpr uint SHARERS = WIDTH > WARP_COLUMNS ? WIDTH / WARP_COLUMNS : 1u;
constexpr uint ROWS = THREADS / WARP / SHARERS * WARP_ROWS, KEYS = ROWS;
constexpr uint UNITS = WIDTH / 8u, OWN_UNITS = UNITS / SHARERS;

// A spare unit keeps neighbouring rows on other banks.
struct Tile {
  uint4 queries[ROWS][UNITS + 1u];
  uint4 cached[KEYS][UNITS + 1u];  // The keys, and then the values.
  uint rows[KEYS];                 // In the pools.
  Sight sights[ROWS];
};

// A thread has two rows, eight apart, and two neighbouring columns of every eight.
struct Running {
  float mixed[OWN_UNITS][4], peaks[2], totals[2];
};

FUNCTION uint warp_row() { return warp_id() / SHARERS * WARP_ROWS; }
FUNCTION uint warp_unit() { return warp_id() % SHARERS * OWN_UNITS; }
FUNCTION uint own_row(uint r) { return warp_row() + 8u * r + lane_id() / 4u; }

// A thread stages one unit of each of these many keys, and keeps all their loads in flight.
constexpr uint OWN_KEYS = KEYS * UNITS / THREADS;

FUNCTION uint own_key(uint n) { return (n * THREADS + thread_id()) / UNITS; }

// Keys past the end repeat the last, since what is there may be anything.
FUNCTION void find_rows(Tile& tile, const Paging& paging, Sight span, uint kv_head, uint first) {
  if (thread_id() >= KEYS) return;
  uint key = min(first + thread_id(), span.end - 1u);
  tile.rows[thread_id()] = row_of_key(paging, span.sequence, kv_head, key);
}

template <uint FORMAT>
FUNCTION void stage_as(Tile& tile, Values pool, uint width) {
  uint unit = thread_id() % UNITS, column = 8u * unit < width ? 8u * unit : 0u;
  Eight loaded[OWN_KEYS];
#pragma unroll
  for (uint n = 0u; n < OWN_KEYS; ++n) {
    loaded[n] = load_eight<FORMAT>(pool, tile.rows[own_key(n)], column, width);
  }
#pragma unroll
  for (uint n = 0u; n < OWN_KEYS; ++n) {
    tile.cached[own_key(n)][unit] = 8u * unit < width ? as_halves<FORMAT>(loaded[n]) : zeros();
  }
}

FUNCTION void stage(Tile& tile, Values pool, uint width) {
  sync();
  if (pool.format == F16) stage_as<F16>(tile, pool, width);
  if (pool.format == STORED_Q8_0) stage_as<STORED_Q8_0>(tile, pool, width);
  if (pool.format == STORED_Q4_0) stage_as<STORED_Q4_0>(tile, pool, width);
  sync();
}

FUNCTION void score(float (&scores)[KEYS / 8u][4], const Tile& tile, uint width) {
  uint lane = lane_id(), left[4], right[4];
#pragma unroll 2
  for (uint unit = 0u; 8u * unit < width; unit += 2u) {
    load_matrices(left, &tile.queries[warp_row() + lane % 16u][unit + lane / 16u]);
#pragma unroll
    for (uint n = 0u; n < KEYS / 8u; n += 2u) {
      load_matrices(right, &tile.cached[8u * (n + lane / 16u) + lane % 8u][unit + lane / 8u % 2u]);
      multiply_halves(scores[n], left, right[0], right[1]);
      multiply_halves(scores[n + 1u], left, right[2], right[3]);
    }
  }
}

// Turns one row's scores into weights, and fades what came before if the peak has risen.
FUNCTION void weigh(float (&scores)[KEYS / 8u][4], Running& own, uint r, Sight sight, uint first) {
  auto seen = [&](uint j) {
    return first + j / 2u * 8u + lane_id() % 4u * 2u + j % 2u - sight.start <
           sight.end - sight.start;
  };
  float peak = own.peaks[r];
#pragma unroll
  for (uint j = 0u; j < KEYS / 4u; ++j) {
    if (seen(j)) peak = fmax(peak, scores[j / 2u][2u * r + j % 2u]);
  }
  peak = lane_max<4u>(peak);
  float fade = __expf(own.peaks[r] - peak);
  own.peaks[r] = peak;
  own.totals[r] *= fade;
#pragma unroll
  for (uint j = 0u; j < KEYS / 4u; ++j) {
    float& weight = scores[j / 2u][2u * r + j % 2u];
    weight = seen(j) ? __expf(weight - peak) : 0.0f;
    own.totals[r] += weight;
  }
#pragma unroll
  for (uint i = 0u; i < 2u * OWN_UNITS; ++i) own.mixed[i / 2u][2u * r + i % 2u] *= fade;
}

// Two fragments of weights are laid out just as one left operand is.
FUNCTION void add_values(Running& own, const float (&weights)[KEYS / 8u][4], const Tile& tile) {
  uint lane = lane_id(), left[4], right[4];
#pragma unroll
  for (uint n = 0u; n < KEYS / 8u; n += 2u) {
#pragma unroll
    for (uint i = 0u; i < 4u; ++i) {
      left[i] = two_halves(weights[n + i / 2u][i % 2u * 2u], weights[n + i / 2u][i % 2u * 2u + 1u]);
    }
#pragma unroll
    for (uint unit = 0u; unit < OWN_UNITS; unit += 2u) {
      const uint4* line = tile.cached[8u * n + lane % 16u];
      load_matrices_transposed(right, line + warp_unit() + unit + lane / 16u);
      multiply_halves(own.mixed[unit], left, right[0], right[1]);
      multiply_halves(own.mixed[unit + 1u], left, right[2], right[3]);
    }
  }
}

// Lone tokens are left to the other attention kernel.
KERNEL attention_cores(In q, In sequences, In positions, In ends, In page_table, Values keys,
                       Values values, In sinks, Out y, Fault fault, Constant WIDTH,
                       Constant KEY_WIDTH, Constant VALUE_WIDTH, Constant PAGE_SIZE,
                       uint sink_count, uint kv_heads, uint group, uint table_width, uint window,
                       float scale, Size tokens, Size sequence_count, Size pages) {
  __shared__ Tile tile;
  Paging paging;
  READ_PAGING(paging);
  // The last tokens see the most keys, so they start first.
  uint rows = tokens * group, tiles = (rows + ROWS - 1u) / ROWS;
  if (group_id() >= tiles * kv_heads) return;
  uint kv_head = group_id() % kv_heads, first_row = (tiles - 1u - group_id() / kv_heads) * ROWS;
  auto place_of = [&](uint row) {
    row = min(first_row + row, rows - 1u);
    return (row / group * kv_heads + kv_head) * group + row % group;
  };
  if (thread_id() < ROWS) {
    uint token = (first_row + thread_id()) / group;
    bool mine = token < tokens && !is_lone(paging, token);
    Sight sight = tile.sights[thread_id()] = mine ? sight_of(paging, token) : blind();
    for (uint i = 0u; mine && sight.end == 0u && i < VALUE_WIDTH; ++i) {
      store(y, place_of(thread_id()) * VALUE_WIDTH + i, 0u);
    }
  }
  for (uint i = thread_id(); i < ROWS * UNITS; i += THREADS) {
    uint column = i % UNITS * 8u, inside = column < KEY_WIDTH ? column : 0u;
    Eight query =
        load_eight<WORDS>(make_values(q, WORDS, 0u), place_of(i / UNITS), inside, KEY_WIDTH);
    tile.queries[i / UNITS][i % UNITS] =
        column < KEY_WIDTH ? as_halves<WORDS>(query, scale) : zeros();
  }
  sync();

  // Each run of rows that can share their reads takes one pass over its keys.
  for (uint from = 0u, to; from < ROWS; from = to) {
    Sight span = tile.sights[from];
    for (to = from + 1u; to < ROWS && span.end != 0u && adjoins(span, tile.sights[to]); ++to) {
      span = widened(span, tile.sights[to]);
    }
    if (span.end == 0u) continue;
    auto in_run = [&](uint r) { return from <= own_row(r) && own_row(r) < to; };
    Running own = {{}, {LOWEST, LOWEST}, {}};
    for (uint first = span.start; first < span.end; first += KEYS) {
      float scores[KEYS / 8u][4] = {};
      find_rows(tile, paging, span, kv_head, first);
      stage(tile, keys, KEY_WIDTH);
      score(scores, tile, KEY_WIDTH);
#pragma unroll
      for (uint r = 0u; r < 2u; ++r) {
        weigh(scores, own, r, in_run(r) ? tile.sights[own_row(r)] : blind(), first);
      }
      stage(tile, values, VALUE_WIDTH);
      add_values(own, scores, tile);
    }
#pragma unroll
    for (uint r = 0u; r < 2u; ++r) {
      uint place = place_of(own_row(r));
      float total = lane_sum<4u>(own.totals[r]);
      float inverse = 1.0f / with_sink(sinks, sink_count, place, own.peaks[r], total);
      float2* into = (float2*)(y + place * VALUE_WIDTH) + lane_id() % 4u;
#pragma unroll
      for (uint unit = 0u; unit < OWN_UNITS; ++unit) {
        if (!in_run(r) || 8u * (warp_unit() + unit) >= VALUE_WIDTH) continue;
        into[4u * (warp_unit() + unit)] =
            make_float2(own.mixed[unit][2u * r] * inverse, own.mixed[unit][2u * r + 1u] * inverse);
      }
    }
  }
}

// Flash attention for one token, HEADS query heads of one KV head, and one split of the keys. Each
// team of lanes takes four keys at a time, its lanes holding eight columns each, so a key or a
// value is one coalesced read that serves every head. The teams then join their sums, and the last
// block of a token to finish joins the splits. Heads may be narrower than WIDTH.
#include "paging.h"
#include "pieces.cuh"
#include "splits.h"

#define MOST_SPLITS 32u

constexpr uint LANES = WIDTH / 8u < WARP ? WIDTH / 8u : WARP, PIECES = WIDTH / 8u / LANES;
constexpr uint TEAMS = THREADS / LANES, KEYS = 4u, ROUND = TEAMS * KEYS;

struct Running {
  float queries[HEADS][8u * PIECES], mixed[HEADS][8u * PIECES], peaks[HEADS], totals[HEADS];
};

struct Cache {
  Values keys, values;
  uint key_width, value_width, kv_head;
};

struct Joining {
  float mixed[TEAMS][HEADS][WIDTH];
  float2 tallies[TEAMS][HEADS];  // The largest score, and the sum of weights.
};

FUNCTION uint column_of(uint i) { return (i / 8u * LANES + thread_id() % LANES) * 8u + i % 8u; }

// Columns past the end repeat the first. Their queries are zeros, and their sums are dropped.
template <uint FORMAT>
FUNCTION void fetch(Eight (&into)[KEYS][PIECES], Values pool, uint width,
                    const uint (&rows)[KEYS]) {
#pragma unroll
  for (uint n = 0u; n < KEYS * PIECES; ++n) {
    uint column = column_of(n % PIECES * 8u) < width ? column_of(n % PIECES * 8u) : 0u;
    into[n / PIECES][n % PIECES] = load_eight<FORMAT>(pool, rows[n / PIECES], column, width);
  }
}

// A key that is not seen may hold anything, so a seen one stands in for it, with no weight.
template <uint FORMAT>
FUNCTION void take_keys(Running& own, const Paging& paging, Sight sight, const Cache& cache,
                        uint first) {
  uint rows[KEYS], page = 0u;
#pragma unroll
  for (uint j = 0u; j < KEYS; ++j) {
    uint key = min(max(first + j, sight.start), sight.end - 1u);
    if (j == 0u || paging.page_size % KEYS != 0u) {
      page = page_row(paging, sight.sequence, cache.kv_head, key);
    }
    rows[j] = page + key % paging.page_size;
  }
  Eight keys[KEYS][PIECES], values[KEYS][PIECES];
  fetch<FORMAT>(keys, cache.keys, cache.key_width, rows);
  fetch<FORMAT>(values, cache.values, cache.value_width, rows);
#pragma unroll
  for (uint h = 0u; h < HEADS; ++h) {
    float scores[KEYS] = {}, peak = own.peaks[h];
#pragma unroll
    for (uint j = 0u; j < KEYS; ++j) {
#pragma unroll
      for (uint i = 0u; i < 8u * PIECES; ++i) {
        scores[j] = fmaf(own.queries[h][i], value_of<FORMAT>(keys[j][i / 8u], i % 8u), scores[j]);
      }
      scores[j] = lane_sum<LANES>(scores[j]);
      peak = fmax(peak, scores[j]);
    }
    float fade = __expf(own.peaks[h] - peak);
    own.peaks[h] = peak;
    own.totals[h] *= fade;
#pragma unroll
    for (uint j = 0u; j < KEYS; ++j) {
      bool seen = first + j - sight.start < sight.end - sight.start;
      scores[j] = seen ? __expf(scores[j] - peak) : 0.0f;
      own.totals[h] += scores[j];
    }
#pragma unroll
    for (uint i = 0u; i < 8u * PIECES; ++i) {
      float sum = own.mixed[h][i] * fade;
#pragma unroll
      for (uint j = 0u; j < KEYS; ++j) {
        sum = fmaf(scores[j], value_of<FORMAT>(values[j][i / 8u], i % 8u), sum);
      }
      own.mixed[h][i] = sum;
    }
  }
}

// One column of the teams' sums as one. `whole` gets its largest score and its sum of weights.
FUNCTION float join_teams(float2& whole, const Joining& joining, uint h, uint column) {
  float sum = 0.0f;
  whole = make_float2(LOWEST, 0.0f);
  for (uint team = 0u; team < TEAMS; ++team) whole.x = fmax(whole.x, joining.tallies[team][h].x);
  for (uint team = 0u; team < TEAMS; ++team) {
    float share = __expf(joining.tallies[team][h].x - whole.x);
    whole.y = fmaf(share, joining.tallies[team][h].y, whole.y);
    sum = fmaf(share, joining.mixed[team][h][column], sum);
  }
  return sum;
}

// Gives the factor by which the sums so far fade.
FUNCTION float add_sink(float2& whole, float sink) {
  float peak = fmax(whole.x, sink), fade = __expf(whole.x - peak);
  whole = make_float2(peak, fmaf(whole.y, fade, __expf(sink - peak)));
  return fade;
}

// The device waits for this one block, so it keeps many loads in flight. A warp weighs one head's
// splits, a lane for each. All the pointers start at the block's first head.
FUNCTION void join_blocks(Out y, In parts, const float2* tallies, float (&shares)[HEADS][WIDTH],
                          uint heads, uint width, uint splits, uint used) {
  static_assert(MOST_SPLITS <= WARP && HEADS * WARP <= THREADS);
  constexpr uint OWN = (HEADS * WIDTH + THREADS - 1u) / THREADS;
  if (warp_id() < heads) {
    float2 tally = __ldcg(tallies + warp_id() * splits + min(lane_id(), used - 1u));
    float peak = lane_max<WARP>(tally.x), share = lane_id() < used ? __expf(tally.x - peak) : 0.0f;
    shares[warp_id()][lane_id()] = share / lane_sum<WARP>(share * tally.y);
  }
  sync();
  float sums[OWN] = {};
#pragma unroll 8
  for (uint split = 0u; split < used; ++split) {
#pragma unroll
    for (uint n = 0u; n < OWN; ++n) {
      uint at = min(n * THREADS + thread_id(), heads * width - 1u), h = at / width;
      float part = as_float(__ldcg(parts + (h * splits + split) * width + at % width));
      sums[n] = fmaf(shares[h][split], part, sums[n]);
    }
  }
#pragma unroll
  for (uint n = 0u; n < OWN; ++n) {
    uint at = n * THREADS + thread_id();
    if (at < heads * width) store_float(y, at, sums[n]);
  }
}

// It takes only the `leading` tokens, and with `only_lone` only the lone ones among them.
KERNEL attention(In q, In sequences, In positions, In ends, In page_table, Values keys,
                 Values values, In sinks, Out y, Out parts, Out tallies, Out arrivals, Fault fault,
                 Constant WIDTH, Constant HEADS, Constant KEY_WIDTH, Constant VALUE_WIDTH,
                 Constant PAGE_SIZE, uint sink_count, uint kv_heads, uint group, uint room,
                 uint most_splits, uint only_lone, uint table_width, uint window, float scale,
                 Size leading, Size tokens, Size sequence_count, Size pages) {
  __shared__ Joining joining;
  Paging paging;
  READ_PAGING(paging);
  uint taken = min(leading, tokens), splits = split_count(taken, room, most_splits);
  uint bunches = (group + HEADS - 1u) / HEADS;
  if (group_id() >= taken * kv_heads * bunches * splits) return;
  uint job = group_id() / splits, split = group_id() % splits, token = job / bunches / kv_heads;
  uint kv_head = job / bunches % kv_heads, first_head = job % bunches * HEADS;
  uint heads = min(group - first_head, HEADS), row = job / bunches * group + first_head;
  if (only_lone != 0u && !is_lone(paging, token)) return;
  Sight sight = sight_of(paging, token);
  uint first_round = sight.start / ROUND, rounds = (sight.end + ROUND - 1u) / ROUND - first_round;
  uint used = max(min(splits, rounds), 1u), team = thread_id() / LANES;
  if (split >= used) return;

  Running own;
#pragma unroll
  for (uint n = 0u; n < HEADS * PIECES; ++n) {
    uint h = n / PIECES, first = n % PIECES * 8u;
    bool inside = column_of(first) < KEY_WIDTH;
    Eight query =
        load_floats(q, row + min(h, heads - 1u), inside ? column_of(first) : 0u, KEY_WIDTH);
#pragma unroll
    for (uint i = 0u; i < 8u; ++i) {
      own.queries[h][first + i] = inside ? value_of<WORDS>(query, i) * scale : 0.0f;
      own.mixed[h][first + i] = 0.0f;
    }
    own.peaks[h] = LOWEST, own.totals[h] = 0.0f;
  }
  const Cache cache = {keys, values, KEY_WIDTH, VALUE_WIDTH, kv_head};
  uint format = aligned_format(keys.format, KEY_WIDTH);
  if (format != aligned_format(values.format, VALUE_WIDTH)) format = RAGGED;
  auto walk = [&](auto fixed) {
#pragma unroll 1
    for (uint round = split; round < rounds; round += splits) {
      uint first = (first_round + round) * ROUND + team * KEYS;
      take_keys<decltype(fixed)::value>(own, paging, sight, cache, first);
    }
  };
  if (format == F16) walk(Fixed<F16>());
  if (format == STORED_Q8_0) walk(Fixed<STORED_Q8_0>());
  if (format == STORED_Q4_0) walk(Fixed<STORED_Q4_0>());
  if (format == WORDS) walk(Fixed<WORDS>());
  if (format == RAGGED) walk(Fixed<RAGGED>());

#pragma unroll
  for (uint h = 0u; h < HEADS; ++h) {
#pragma unroll
    for (uint i = 0u; i < 8u * PIECES; ++i) joining.mixed[team][h][column_of(i)] = own.mixed[h][i];
    if (thread_id() % LANES == 0u)
      joining.tallies[team][h] = make_float2(own.peaks[h], own.totals[h]);
  }
  sync();
  float2 whole;
  for (uint at = thread_id(); at < heads * VALUE_WIDTH; at += THREADS) {
    uint h = at / VALUE_WIDTH, column = at % VALUE_WIDTH, part = (row + h) * splits + split;
    float sum = join_teams(whole, joining, h, column);
    // The first split takes the sink as one more key.
    if (sink_count != 0u && split == 0u)
      sum *= add_sink(whole, load_float(sinks, (row + h) % sink_count));
    if (used == 1u) store_float(y, row * VALUE_WIDTH + at, rounds == 0u ? 0.0f : sum / whole.y);
    if (used > 1u) store_float(parts, part * VALUE_WIDTH + column, sum);
    if (used > 1u && column == 0u) ((float2*)tallies)[part] = whole;
  }
  if (used == 1u) return;

  // The count wraps to zero at the last arrival, ready for the next launch.
  __threadfence();
  sync();
  if (!__syncthreads_or(thread_id() == 0u && atomicInc(arrivals + job, used - 1u) == used - 1u))
    return;
  __threadfence();
  join_blocks(y + row * VALUE_WIDTH, parts + row * splits * VALUE_WIDTH,
              (const float2*)tallies + row * splits, joining.mixed[0], heads, VALUE_WIDTH, splits,
              used);
}

// TOKENS tokens times up to three matrices, at the speed of memory. A block first norms the tokens
// and rounds them to int8 in shared memory. Then each warp takes two rows at a time, its lanes
// reading neighbouring groups with 16-byte loads and multiplying their packed codes by dp4a. A
// token's sums run in the same order in every variant.
#include "endings.h"
#include "pieces.cuh"
#include "spans.h"

#define ROWS 2u

constexpr uint WARPS = THREADS / WARP, AHEAD = TOKENS == 1u ? 2u : 1u;

struct Step {
  float scale;
  short sums[2];  // Of each side's codes.
};

struct Staged {
  uint4 codes[TOKENS][2][GROUPS];  // By side, so that neighbouring lanes read neighbouring units.
  Step steps[TOKENS][GROUPS];
  float squares[TOKENS][WARPS];
};

struct Tokens {
  Eight own, gains;
};

struct Batch {
  In x, gain;
  uint normed, width, first, live;

  __device__ uint token(uint t) const { return first + (t < live ? t : live - 1u); }

  // WORDS, or RAGGED for a width that is no multiple of 8. With no norm, x stands in for the gain.
  template <uint FORMAT>
  __device__ Tokens fetch(uint t, uint column) const {
    Values gains = make_values(normed != 0u ? gain : x, WORDS, 0u);
    return {load_eight<FORMAT>(make_values(x, WORDS, 0u), token(t), column, width),
            load_eight<FORMAT>(gains, normed != 0u ? 0u : token(t), column, width)};
  }

  __device__ float gained(const Tokens& loaded, uint i) const {
    return value_of<WORDS>(loaded.own, i) *
           (normed != 0u ? value_of<WORDS>(loaded.gains, i) : 1.0f);
  }
};

// Four neighbouring lanes hold one group, eight values each.
FUNCTION void round_group(Staged& staged, uint t, uint column, bool inside,
                          const float (&values)[8]) {
  uint peak = 0u, words[2] = {0u, 0u};
#pragma unroll
  for (uint i = 0u; i < 8u; ++i) peak = max(peak, as_uint(values[i]) & 0x7fffffffu);
  float scale = as_float(lane_max<4u>(peak)) * (1.0f / 127.0f), inverse = inverse_of(scale);
  int sum = 0;
#pragma unroll
  for (uint i = 0u; i < 8u; ++i) {
    int code = __float2int_rn(values[i] * inverse);
    sum += code;
    words[i / 4u] |= (to_uint(code) & 255u) << i % 4u * 8u;
  }
  sum = lane_sum<2u>(sum);
  if (!inside) return;
  uint group = column / 32u, side = column / 16u % 2u, within = column / 8u % 2u;
  ((uint2*)&staged.codes[t][side][group])[within] = make_uint2(words[0], words[1]);
  if (within == 0u) staged.steps[t][group].sums[side] = (short)sum;
  if (column % 32u == 0u) staged.steps[t][group].scale = scale;
}

// No weight is read until this is done, so several passes load together.
template <uint FORMAT>
FUNCTION void stage(Staged& staged, const Batch& batch, bool rounding) {
  constexpr uint PASSES = FORMAT == RAGGED ? 1u : 4u, PASS = 8u * THREADS;
#pragma unroll 1
  for (uint t = 0u; t < TOKENS; ++t) {
    float squares = 0.0f;
#pragma unroll 1
    for (uint first = 0u; first < batch.width; first += PASSES * PASS) {
      Tokens loaded[PASSES];
#pragma unroll
      for (uint n = 0u; n < PASSES; ++n) {
        uint column = first + n * PASS + 8u * thread_id();
        loaded[n] = batch.fetch<FORMAT>(t, column < batch.width ? column : 0u);
      }
#pragma unroll
      for (uint n = 0u; n < PASSES; ++n) {
        if (first + n * PASS >= batch.width) break;
        uint column = first + n * PASS + 8u * thread_id();
        float values[8];
#pragma unroll
        for (uint i = 0u; i < 8u; ++i) {
          float value = column < batch.width ? value_of<WORDS>(loaded[n].own, i) : 0.0f;
          squares = fmaf(value, value, squares);
          values[i] = batch.gained(loaded[n], i);
        }
        if (rounding) round_group(staged, t, column, column < batch.width, values);
      }
    }
    squares = lane_sum<WARP>(squares);
    if (lane_id() == 0u) staged.squares[t][warp_id()] = squares;
  }
  sync();
}

template <uint FORMAT>
FUNCTION void add_group(float (&sums)[ROWS][TOKENS], const Group (&groups)[ROWS],
                        const Staged& staged, uint at) {
  const int zero = to_int(zero_of(FORMAT));
  const bool apart = is_sided(FORMAT);
#pragma unroll
  for (uint t = 0u; t < TOKENS; ++t) {
    uint4 sides[2] = {staged.codes[t][0][at], staged.codes[t][1][at]};
    Step step = staged.steps[t][at];
#pragma unroll
    for (uint r = 0u; r < ROWS; ++r) {
      int dots[2] = {-zero * step.sums[0], -zero * step.sums[1]};
#pragma unroll
      for (uint k = 0u; k < 8u; ++k) {
        uint codes = codes_of(groups[r], FORMAT, k);
        dots[k / 4u] = dot_unsigned(codes, pick(sides[k / 4u], k % 4u), dots[k / 4u]);
      }
      float sum = group_scale(groups[r], FORMAT, 0u) * to_float(dots[0] + (apart ? 0 : dots[1]));
      if (apart) sum = fmaf(group_scale(groups[r], FORMAT, 1u), to_float(dots[1]), sum);
      if (has_minimum(FORMAT)) {
        float first = to_float(step.sums[0] + (apart ? 0 : step.sums[1]));
        sum = fmaf(group_minimum(groups[r], FORMAT, 0u), first, sum);
        if (apart) sum = fmaf(group_minimum(groups[r], FORMAT, 1u), to_float(step.sums[1]), sum);
      }
      sums[r][t] = fmaf(sum, step.scale, sums[r][t]);
    }
  }
}

// A group past the end repeats the last, so that no load waits on a branch.
template <uint FORMAT>
FUNCTION void add_blocks(float (&sums)[ROWS][TOKENS], Values w, const uint (&rows)[ROWS],
                         const Staged& staged, uint count) {
  w.format = FORMAT;
#pragma unroll 1
  for (uint first = lane_id(); first < count; first += AHEAD * WARP) {
    Group groups[AHEAD][ROWS];
#pragma unroll
    for (uint i = 0u; i < AHEAD * ROWS; ++i) {
      uint at = min(first + i / ROWS * WARP, count - 1u);
      groups[i / ROWS][i % ROWS] = fetch_group(w, rows[i % ROWS] * count + at);
    }
#pragma unroll
    for (uint a = 0u; a < AHEAD; ++a) {
      if (first + a * WARP >= count) continue;
#pragma unroll
      for (uint r = 0u; r < ROWS; ++r) groups[a][r] = unpacked<FORMAT>(w, groups[a][r]);
      add_group<FORMAT>(sums, groups[a], staged, first + a * WARP);
    }
  }
}

// Float weights meet the tokens unrounded, which the first-level cache serves.
template <uint FORMAT>
FUNCTION void add_floats(float (&sums)[ROWS][TOKENS], Values w, const uint (&rows)[ROWS],
                         const Batch& batch) {
  constexpr uint STEPS = FORMAT == RAGGED ? 1u : AHEAD;
#pragma unroll 1
  for (uint first = 8u * lane_id(); first < batch.width; first += STEPS * 8u * WARP) {
    Eight weights[STEPS][ROWS];
#pragma unroll
    for (uint i = 0u; i < STEPS * ROWS; ++i) {
      uint column = first + i / ROWS * 8u * WARP;
      column = column < batch.width ? column : first;
      weights[i / ROWS][i % ROWS] = load_eight<FORMAT>(w, rows[i % ROWS], column, batch.width);
    }
#pragma unroll
    for (uint n = 0u; n < STEPS * TOKENS; ++n) {
      uint step = n / TOKENS, t = n % TOKENS, column = first + step * 8u * WARP;
      if (column >= batch.width) continue;
      Tokens loaded = batch.fetch<FORMAT == RAGGED ? RAGGED : WORDS>(t, column);
#pragma unroll
      for (uint i = 0u; i < 8u * ROWS; ++i) {
        float weight = value_of<FORMAT>(weights[step][i / 8u], i % 8u);
        sums[i / 8u][t] = fmaf(weight, batch.gained(loaded, i % 8u), sums[i / 8u][t]);
      }
    }
  }
}

// Gives lane ROWS * t + r the product of token t and row `row + r`.
FUNCTION float multiply(Values w, uint row, uint height, const Staged& staged, const Batch& batch) {
  const uint rows[ROWS] = {row, min(row + 1u, height - 1u)};
  float sums[ROWS][TOKENS] = {}, own = 0.0f;
  if (batch.width % 8u != 0u || is_stored(w.format)) {
    add_floats<RAGGED>(sums, w, rows, batch);
  } else {
    with_format(w.format, [&](auto fixed) {
      constexpr uint FORMAT = decltype(fixed)::value;
      if constexpr (FORMAT < STORED_Q8_0) add_floats<FORMAT>(sums, w, rows, batch);
      if constexpr (FORMAT >= PLANES) {
        add_blocks<FORMAT>(sums, w, rows, staged, batch.width / 32u);
      }
    });
  }
#pragma unroll
  for (uint i = 0u; i < ROWS * TOKENS; ++i) {
    float sum = lane_sum<WARP>(sums[i % ROWS][i / ROWS]);
    if (lane_id() == i) own = sum;
  }
  return own;
}

// `other` is the norm's gain or the residual. With a gate, w0 is the up matrix and w1 the gate.
// `blocks` blocks share the rows for each batch of tokens; those with the same rows are neighbours.
// With `experts`, TOKENS is 1, and `share` tokens read each row of x.
KERNEL matvec(In x, In other, In ids, Values w0, Values w1, Values w2, Out y0, Out y1, Out y2,
              Fault fault, Constant TOKENS, Constant GROUPS, uint experts, uint share, uint rows0,
              uint rows1, uint rows2, uint width, uint normed, uint ending, uint blocks, float eps,
              Size tokens) {
  __shared__ Staged staged;
  uint batches = (tokens + TOKENS - 1u) / TOKENS;
  if (group_id() >= batches * blocks) return;
  uint first = group_id() % batches * TOKENS;
  Batch batch = {
      x, other, normed, width, TOKENS == 1u ? first / share : first, min(tokens - first, TOKENS)};
  uint base = TOKENS == 1u ? expert_of(ids, fault, experts, first) * rows0 : 0u;
  bool rounding = max(w0.format, max(w1.format, w2.format)) >= PLANES;
  if (width % 8u == 0u && (rounding || normed != 0u)) stage<WORDS>(staged, batch, rounding);
  if (width % 8u != 0u && normed != 0u) stage<RAGGED>(staged, batch, false);

  uint t = lane_id() / ROWS;
  float factor = 1.0f, squares = 0.0f;
  if (normed != 0u) {
    for (uint warp = 0u; warp < WARPS; ++warp) squares += staged.squares[t % TOKENS][warp];
    factor = 1.0f / sqrt(squares / to_float(width) + eps);
  }
  uint second = (rows0 + 1u) / ROWS, third = second + (rows1 + 1u) / ROWS;
  uint pairs = third + (rows2 + 1u) / ROWS;
  for (uint pair = group_id() / batches * WARPS + warp_id(); pair < pairs; pair += blocks * WARPS) {
    uint slot = pair < second ? 0u : pair < third ? 1u : 2u;
    uint height = slot == 0u ? rows0 : slot == 1u ? rows1 : rows2;
    uint row = (pair - (slot == 0u ? 0u : slot == 1u ? second : third)) * ROWS;
    float product = 0.0f, gate = 0.0f;
#pragma unroll 1
    for (int matrix = ending >= GATED ? 1 : slot; matrix >= to_int(slot); --matrix) {
      gate = product;
      Values w = matrix == 0 ? w0 : matrix == 1 ? w1 : w2;
      product = multiply(w, base + row, base + height, staged, batch) * factor;
    }
    row += lane_id() % ROWS;
    if (t >= batch.live || row >= height) continue;
    uint at = (first + t) * height + row;
    float result =
        ending >= GATED ? gated(ending - GATED, gate, product) : finish(ending, product, other, at);
    store_float(slot == 0u ? y0 : slot == 1u ? y1 : y2, at, result);
  }
}

// TOKENS tokens times up to three matrices, at the speed of memory. A work group first rounds the
// tokens to int8 in local memory, and sums their squares for the norm. Then each sub-group takes
// ROWS rows at a time, its lanes reading neighbouring groups with 16-byte loads. A token's sums run
// in the same order for any TOKENS.
#include "endings.h"
#include "rows.hpp"
#include "spans.h"

#define ROWS 2u
#define MOST_TOKENS 4u
#define GROUP_WORDS 10u  // In local memory, for each 32 values of a token.

// Local memory. Sides lie apart, so that neighbouring lanes read neighbouring units.
struct Stage {
  Shared board;
  uint groups;  // Of one token, or 0 if no matrix has blocks.

  FUNCTION uint* side(uint t, uint side, uint group) const {
    return board + 4u * ((2u * t + side) * groups + group);
  }
  FUNCTION uint* scales(uint t, uint group) const {
    return side(TOKENS, 0u, 0u) + 2u * (t * groups + group);
  }
  FUNCTION uint* squares(uint t) const {
    return board + GROUP_WORDS * TOKENS * groups + t * SUB_GROUPS;
  }
  FUNCTION Rounded rounded(uint t, uint group) const {
    Floats<2> pair = load_floats<2>(scales(t, group), 0u);
    return {{load4(side(t, 0u, group), 0u), load4(side(t, 1u, group), 0u)}, pair[0], pair[1]};
  }
};

// A token past the batch's end repeats the last.
struct Batch {
  In x, gain;
  uint normed, width, first, last;

  FUNCTION Eight raw(uint t, uint column) const {
    return load_row<8>(floats(x), least(first + t, last), column, width, RAGGED);
  }
  FUNCTION Eight gains(uint column) const {
    return normed != 0u ? load_row<8>(floats(gain), 0u, column, width, RAGGED) : Eight(1.0f);
  }
};

// Four neighbouring lanes hold one group, eight values each.
FUNCTION void round_eight(const Stage& stage, uint t, uint column, const Eight& values) {
  uint peak = 0u, words[2] = {0u, 0u};
#pragma unroll
  for (int i = 0; i < 8; ++i) peak = most(peak, as_uint(values[i]) & 0x7fffffffu);
  peak = most(peak, sycl::permute_group_by_xor(lanes(), peak, 1u));
  peak = most(peak, sycl::permute_group_by_xor(lanes(), peak, 2u));
  float step = as_float(peak) / 127.0f, inverse = inverse_of(step);
  int sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int code = to_int(sycl::rint(values[i] * inverse));
    sum += code;
    words[i / 4] |= (to_uint(code) & 255u) << i % 4 * 8;
  }
  sum += sycl::permute_group_by_xor(lanes(), sum, 1u);
  sum += sycl::permute_group_by_xor(lanes(), sum, 2u);
  uint group = column / 32u, quarter = column / 8u % 4u;
  if (group >= stage.groups) return;
  uint* codes = stage.side(t, quarter / 2u, group) + quarter % 2u * 2u;
  codes[0] = words[0], codes[1] = words[1];
  if (quarter < 2u) stage.scales(t, group)[quarter] = as_uint(quarter == 0u ? step : step * sum);
}

FUNCTION void fill(const Stage& stage, const Batch& batch, bool rounding) {
#pragma unroll 1
  for (uint t = 0u; t < TOKENS; ++t) {
    float squares = 0.0f;
#pragma unroll 1
    for (uint first = 8u * LANES * sub_group_id(); first < batch.width; first += 8u * THREADS) {
      uint column = first + 8u * lane_id(), inside = column < batch.width ? column : 0u;
      Eight values = batch.raw(t, inside);
      if (column < batch.width) squares = add_dot(squares, values, values);
      if (rounding) round_eight(stage, t, column, values * batch.gains(inside));
    }
    squares = lane_sum(squares);
    if (lane_id() == 0u) stage.squares(t)[sub_group_id()] = as_uint(squares);
  }
  sync();
}

using Sums = float[MOST_TOKENS][ROWS];

// Here and below, a lane past the row's end repeats another, so that no load waits on a branch.
FUNCTION void add_blocks(Sums& sums, Values w, const uint (&rows)[ROWS], const Stage& stage) {
#pragma unroll 1
  for (uint first = 0u; first < stage.groups; first += LANES) {
    uint group = least(first + lane_id(), stage.groups - 1u);
    bool inside = first + lane_id() < stage.groups;
    Weights weights[ROWS];
#pragma unroll
    for (uint r = 0u; r < ROWS; ++r) {
      weights[r] = decoded(load_group(w, rows[r] * stage.groups + group), w.format);
    }
#pragma unroll
    for (uint t = 0u; t < MOST_TOKENS; ++t) {
      if (t >= TOKENS) continue;
      Rounded x = stage.rounded(t, group);
#pragma unroll
      for (uint r = 0u; r < ROWS; ++r) {
        float sum = add_group(sums[t][r], weights[r], x, w.format, DOTS);
        sums[t][r] = inside ? sum : sums[t][r];
      }
    }
  }
}

// Float weights meet the tokens unrounded, which the first-level cache serves.
FUNCTION void add_floats(Sums& sums, Values w, const uint (&rows)[ROWS], const Batch& batch) {
#pragma unroll 1
  for (uint first = 0u; first < batch.width; first += 8u * LANES) {
    bool inside = first + 8u * lane_id() < batch.width;
    uint column = inside ? first + 8u * lane_id() : first;
    Eight weights[ROWS], gains = batch.gains(column);
#pragma unroll
    for (uint r = 0u; r < ROWS; ++r) {
      weights[r] = load_row<8>(w, rows[r], column, batch.width, RAGGED);
    }
#pragma unroll
    for (uint t = 0u; t < MOST_TOKENS; ++t) {
      if (t >= TOKENS) continue;
      Eight x = batch.raw(t, column) * gains;
#pragma unroll
      for (uint r = 0u; r < ROWS; ++r) {
        float sum = add_dot(sums[t][r], weights[r], x);
        sums[t][r] = inside ? sum : sums[t][r];
      }
    }
  }
}

// Gives lane ROWS * t + r the product of token t and row `row + r`.
FUNCTION float multiply(Values w, uint row, uint height, const Stage& stage, const Batch& batch) {
  const uint rows[ROWS] = {row, least(row + 1u, height - 1u)};
  Sums sums = {};
  if (kind_of(w.format) == PLANES) {
    add_blocks(sums, w, rows, stage);
  } else {
    add_floats(sums, w, rows, batch);
  }
  float own = 0.0f;
#pragma unroll
  for (uint i = 0u; i < ROWS * MOST_TOKENS; ++i) {
    if (i >= ROWS * TOKENS) continue;
    float sum = lane_sum(sums[i / ROWS][i % ROWS]);
    if (lane_id() == i) own = sum;
  }
  return own;
}

// `other` is the norm's gain or the residual. With a gate, w0 is the up matrix and w1 the gate.
// `sharers` work groups share the rows for each batch of tokens.
// With `experts`, TOKENS is 1, and `share` tokens read each row of x.
KERNEL matvec(In x, In other, In ids, Values w0, Values w1, Values w2, Out y0, Out y1, Out y2,
              Fault fault, Shared board, Constant TOKENS, Constant RAGGED, Constant DOTS,
              uint board_words, uint experts, uint share, uint rows0, uint rows1, uint rows2,
              uint width, uint normed, uint ending, uint sharers, float eps, Size tokens) {
  uint batches = (tokens + TOKENS - 1u) / TOKENS;
  if (group_id() >= batches * sharers) return;
  uint first = group_id() % batches * TOKENS;
  uint base = TOKENS == 1u ? expert_of(ids, fault, experts, first) * rows0 : 0u;
  Batch batch = {x, other, normed, width, TOKENS == 1u ? first / share : first, tokens - 1u};
  bool rounding = most(w0.format, most(w1.format, w2.format)) >= PLANES;
  Stage stage = {board, rounding ? width / 32u : 0u};
  if (rounding || normed != 0u) fill(stage, batch, rounding);

  uint t = least(lane_id() / ROWS, TOKENS - 1u);
  float factor = 1.0f, squares = 0.0f;
  if (normed != 0u) {
    for (uint i = 0u; i < SUB_GROUPS; ++i) squares += as_float(stage.squares(t)[i]);
    factor = 1.0f / sqrt(squares / to_float(width) + eps);
  }
  uint second = (rows0 + 1u) / ROWS, third = second + (rows1 + 1u) / ROWS;
  uint pairs = third + (rows2 + 1u) / ROWS, stride = sharers * SUB_GROUPS;
#pragma unroll 1
  for (uint pair = group_id() / batches * SUB_GROUPS + sub_group_id(); pair < pairs;
       pair += stride) {
    int slot = pair < second ? 0 : pair < third ? 1 : 2;
    uint height = slot == 0 ? rows0 : slot == 1 ? rows1 : rows2;
    uint row = (pair - (slot == 0 ? 0u : slot == 1 ? second : third)) * ROWS;
    float product = 0.0f, gate = 0.0f;
#pragma unroll 1
    for (int matrix = ending >= GATED ? 1 : slot; matrix >= slot; --matrix) {
      In words = matrix == 0 ? w0_words : matrix == 1 ? w1_words : w2_words;
      uint groups = matrix == 0 ? w0_groups : matrix == 1 ? w1_groups : w2_groups;
      gate = product;
      // Matrices of one format share their code.
      if (matrix == 1 && w1.format != w0.format) {
        product = multiply(make_values(words, w1.format, groups), base + row, base + height, stage,
                           batch);
      } else if (matrix == 2 && w2.format != w0.format) {
        product = multiply(make_values(words, w2.format, groups), base + row, base + height, stage,
                           batch);
      } else {
        product = multiply(make_values(words, w0.format, groups), base + row, base + height, stage,
                           batch);
      }
      product *= factor;
    }
    row += lane_id() % ROWS;
    if (lane_id() >= ROWS * TOKENS || first + t >= tokens || row >= height) continue;
    uint at = (first + t) * height + row;
    float result =
        ending >= GATED ? gated(ending - GATED, gate, product) : finish(ending, product, other, at);
    store_float(slot == 0 ? y0 : slot == 1 ? y1 : y2, at, result);
  }
}

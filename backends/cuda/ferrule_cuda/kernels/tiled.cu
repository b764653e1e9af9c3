// Many tokens times a matrix. A block takes THREADS / 2 rows and 64 tokens, and each warp a square
// of 32 of each. Both sides pass through shared memory, four slices of 32 bytes at a time, while
// the next four load. A slice is a group of int8 codes, 16 halves or 8 floats. Each thread owns the
// sums that the tensor cores would give it, so CORES changes only how a slice is multiplied.
#include "endings.h"
#include "pieces.cuh"
#include "spans.h"

// What KIND says of a slice of weights.
#define SCALED 0u         // Codes under one scale.
#define SHIFTED 1u        // The same, with a minimum.
#define SIDED 2u          // Codes under a scale for each 16.
#define SIDED_SHIFTED 3u  // The same, with a minimum for each.
#define HALVES 4u
#define FLOATS 5u

#define TILE_TOKENS 64u
#define THREADS_PER_ROW 2u

constexpr uint TILE_ROWS = THREADS / THREADS_PER_ROW, SLICES = 4u;
constexpr uint STRIDE = 2u * SLICES + 1u;  // A spare unit keeps neighbouring rows on other banks.
constexpr uint OWN_WEIGHTS = TILE_ROWS * SLICES / THREADS;
constexpr uint OWN_TOKENS = TILE_TOKENS * SLICES / THREADS;
constexpr uint SLICE_VALUES = KIND == FLOATS ? 8u : KIND == HALVES ? 16u : 32u;
constexpr bool APART = KIND == SIDED || KIND == SIDED_SHIFTED;

// Added to an integer below 2^22, it gives the bits of that integer plus 1.5 * 2^23 as a float. A
// subtraction then converts it, at four times the rate of the conversion unit.
constexpr int BIAS = 0x4b400000;

struct Tile {
  uint4 weights[TILE_ROWS][STRIDE], tokens[TILE_TOKENS][STRIDE];
  float2 weight_scales[SLICES][TILE_ROWS], token_scales[SLICES][TILE_TOKENS];
  // Only SIDED_SHIFTED has these: each side's minimum, and the sum of each side of a token.
  float2 minimums[SLICES][KIND == SIDED_SHIFTED ? TILE_ROWS : 1u];
  float2 side_sums[SLICES][KIND == SIDED_SHIFTED ? TILE_TOKENS : 1u];
  // Where each token's results start in y, and the tile's edges. Here they take no registers.
  uint places[TILE_TOKENS], rows_left, tokens_left;
};

struct Operands {
  Values w;
  In x, scales;
  uint first_row, rows;  // With experts, they count the rows of those before too.
  uint first_token, tokens, width;
};

struct Fetched {
  Group weights[OWN_WEIGHTS];
  Eight tokens[OWN_TOKENS];
  float2 scales[OWN_TOKENS];
};

// Calls `run` with the format of the weights, which is one that suits KIND. A LEAN variant has
// registers only for the commonest: those with a plain half for a scale, or with six bits.
template <class Run>
FUNCTION void with_own_format(const Operands& of, Run run) {
  if constexpr (KIND >= HALVES) {
    if (of.width % 8u != 0u || of.w.format >= STORED_Q8_0) return run(Fixed<RAGGED>());
  }
  with_format(of.w.format, [&](auto fixed) {
    constexpr uint FORMAT = decltype(fixed)::value, SCHEME = FORMAT >> SCHEME_AT & 7u;
    constexpr uint OWN = (FORMAT >> SIDED_AT & 1u) * SIDED +
                         (SCHEME == DIRECT_PAIR || SCHEME == NESTED_PAIR) * SHIFTED;
    constexpr bool FLOAT = KIND == HALVES ? FORMAT == F16 : KIND == FLOATS && FORMAT < STORED_Q8_0;
    constexpr bool FITS = LEAN == 0u || SCHEME == DIRECT || (FORMAT >> BITS_AT & 15u) == 6u;
    if constexpr (FORMAT >= PLANES ? KIND == OWN && FITS : FLOAT) run(fixed);
  });
}

// Whatever lies past an edge repeats something inside, so that no load waits on a branch.
FUNCTION uint inside(uint column, uint width) { return column < width ? column : 0u; }

FUNCTION uint own_column(uint step) {
  return (step * SLICES + thread_id() % SLICES) * SLICE_VALUES;
}
FUNCTION uint own_line(uint n) { return (n * THREADS + thread_id()) / SLICES; }
FUNCTION uint weight_row(const Operands& of, uint n) {
  return min(of.first_row + own_line(n), of.rows - 1u);
}

FUNCTION void fetch(Fetched& next, const Operands& of, uint step) {
  uint column = inside(own_column(step), of.width);
  with_own_format(of, [&](auto fixed) {
    constexpr uint FORMAT = decltype(fixed)::value;
#pragma unroll
    for (uint n = 0u; n < OWN_WEIGHTS; ++n) {
      uint row = weight_row(of, n);
      Group& into = next.weights[n];
      if constexpr (KIND == FLOATS) {
        Eight eight = load_eight<FORMAT>(of.w, row, column, of.width);
        into.low = eight.low, into.high = eight.high;
      } else if constexpr (KIND == HALVES) {
        into.low = as_halves<FORMAT>(load_eight<FORMAT>(of.w, row, column, of.width));
        uint rest = inside(column + 8u, of.width);
        into.high = as_halves<FORMAT>(load_eight<FORMAT>(of.w, row, rest, of.width));
      } else {
        Values w = make_values(of.w.words, FORMAT, of.w.groups);
        into = fetch_group(w, row * (of.width / 32u) + column / 32u);
      }
    }
  });
#pragma unroll
  for (uint n = 0u; n < OWN_TOKENS; ++n) {
    uint token = min(of.first_token + own_line(n), of.tokens - 1u);
    uint slice = token * ((of.width + 31u) / 32u * 32u / SLICE_VALUES) + column / SLICE_VALUES;
    next.tokens[n] = KIND == FLOATS ? load_floats(of.x, token, column, of.width)
                                    : Eight{load4(of.x, 2u * slice), load4(of.x, 2u * slice + 1u)};
    if (KIND < HALVES) next.scales[n] = ((const float2*)of.scales)[slice];
  }
}

FUNCTION float side_sum(uint4 codes) {
  int sum = 0;
#pragma unroll
  for (uint k = 0u; k < 4u; ++k) sum = dot_signed(pick(codes, k), EACH_BYTE, sum);
  return to_float(sum);
}

// Codes become signed bytes. Past the end of a row, both sides are zeros.
FUNCTION void stage(Tile& tile, const Fetched& next, const Operands& of, uint step) {
  uint slice = thread_id() % SLICES, column = own_column(step);
  bool live = column < of.width, whole = column + (KIND == HALVES ? 8u : 0u) < of.width;
  with_own_format(of, [&](auto fixed) {
    constexpr uint FORMAT = decltype(fixed)::value;
#pragma unroll
    for (uint n = 0u; n < OWN_WEIGHTS; ++n) {
      Group group = next.weights[n];
      group.index = weight_row(of, n) * (of.width / 32u) + column / 32u;  // It spares a register.
      if constexpr (KIND < HALVES) group = unpacked<FORMAT>(of.w, group);
      auto word = [&](uint k) {
        if (KIND == FLOATS) return as_uint(value_of<FORMAT>({group.low, group.high}, k));
        if (KIND == HALVES) return pick(k < 4u ? group.low : group.high, k % 4u);
        return (codes_of(group, FORMAT, k) + (128u - zero_of(FORMAT)) * EACH_BYTE) ^ 0x80808080u;
      };
      uint4* into = &tile.weights[own_line(n)][2u * slice];
      into[0] = live ? make_uint4(word(0u), word(1u), word(2u), word(3u)) : zeros();
      into[1] = whole ? make_uint4(word(4u), word(5u), word(6u), word(7u)) : zeros();
      if (KIND >= HALVES) continue;
      float minimum = group_minimum(group, FORMAT, 0u);
      float second = APART ? group_scale(group, FORMAT, 1u) : minimum;
      tile.weight_scales[slice][own_line(n)] =
          live ? make_float2(group_scale(group, FORMAT, 0u), second) : make_float2(0.0f, 0.0f);
      if (KIND != SIDED_SHIFTED) continue;
      tile.minimums[slice][own_line(n)] =
          live ? make_float2(minimum, group_minimum(group, FORMAT, 1u)) : make_float2(0.0f, 0.0f);
    }
  });
#pragma unroll
  for (uint n = 0u; n < OWN_TOKENS; ++n) {
    tile.tokens[own_line(n)][2u * slice] = live ? next.tokens[n].low : zeros();
    tile.tokens[own_line(n)][2u * slice + 1u] = live ? next.tokens[n].high : zeros();
    if (KIND >= HALVES) continue;
    tile.token_scales[slice][own_line(n)] = live ? next.scales[n] : make_float2(0.0f, 0.0f);
    if (KIND != SIDED_SHIFTED) continue;
    tile.side_sums[slice][own_line(n)] =
        make_float2(side_sum(next.tokens[n].low), side_sum(next.tokens[n].high));
  }
}

// Sum i of the warp's fragment (m, n) is at this row and this token of the tile.
FUNCTION uint warp_row() { return warp_id() / 2u * 32u; }
FUNCTION uint warp_token() { return warp_id() % 2u * 32u; }
FUNCTION uint row_of(uint m, uint i) { return warp_row() + 16u * m + i / 2u * 8u + lane_id() / 4u; }
FUNCTION uint token_of(uint n, uint i) {
  return warp_token() + 8u * n + lane_id() % 4u * 2u + i % 2u;
}

// The dots start from BIAS. Unless the sides are APART, the first has both.
FUNCTION void add_scaled(float& sum, int first, int second, const Tile& tile, uint slice, uint row,
                         uint t) {
  float2 weight = tile.weight_scales[slice][row], token = tile.token_scales[slice][t];
  float dot = (as_float(first) - as_float(BIAS)) * weight.x;
  if (APART) dot = fmaf(as_float(second) - as_float(BIAS), weight.y, dot);
  if (KIND == SIDED_SHIFTED) {
    float2 minimums = tile.minimums[slice][row], sums = tile.side_sums[slice][t];
    dot = fmaf(minimums.y, sums.y, fmaf(minimums.x, sums.x, dot));
  }
  sum = fmaf(dot, token.x, sum);
  if (KIND == SHIFTED) sum = fmaf(weight.y, token.y, sum);
}

FUNCTION void multiply_on_cores(float (&sums)[2][4][4], const Tile& tile, uint slice) {
  uint lane = lane_id(), left[2][4], right[4];
#pragma unroll
  for (uint m = 0u; m < 2u; ++m) {
    load_matrices(left[m],
                  &tile.weights[warp_row() + 16u * m + lane % 16u][2u * slice + lane / 16u]);
  }
#pragma unroll
  for (uint f = 0u; f < 8u; ++f) {
    uint m = f % 2u, n = f / 2u, token = warp_token() + 8u * (n + lane / 16u) + lane % 8u;
    if (f % 4u == 0u) load_matrices(right, &tile.tokens[token][2u * slice + lane / 8u % 2u]);
    uint b0 = right[n % 2u * 2u], b1 = right[n % 2u * 2u + 1u];
    if constexpr (KIND == HALVES) {
      multiply_halves(sums[m][n], left[m], b0, b1);
    } else {
      int first[4] = {BIAS, BIAS, BIAS, BIAS}, second[4] = {BIAS, BIAS, BIAS, BIAS};
      if constexpr (APART) {
        multiply_bytes_16(first, left[m][0], left[m][1], b0);
        multiply_bytes_16(second, left[m][2], left[m][3], b1);
      } else {
        multiply_bytes_32(first, left[m], b0, b1);
      }
#pragma unroll
      for (uint i = 0u; i < 4u; ++i) {
        add_scaled(sums[m][n][i], first[i], second[i], tile, slice, row_of(m, i), token_of(n, i));
      }
    }
  }
}

FUNCTION void multiply_on_lanes(float (&sums)[2][4][4], const Tile& tile, uint slice) {
#pragma unroll
  for (uint f = 0u; f < 32u; ++f) {
    uint n = f / 8u, m = f / 4u % 2u, i = f % 4u, row = row_of(m, i), token = token_of(n, i);
    int dots[2] = {BIAS, BIAS};
#pragma unroll
    for (uint k = 0u; k < 8u; ++k) {
      uint a = pick(tile.weights[row][2u * slice + k / 4u], k % 4u);
      uint b = pick(tile.tokens[token][2u * slice + k / 4u], k % 4u);
      uint side = APART ? k / 4u : 0u;
      if (KIND == FLOATS) sums[m][n][i] = fmaf(as_float(a), as_float(b), sums[m][n][i]);
      if (KIND != FLOATS) dots[side] = dot_signed(a, b, dots[side]);
    }
    if (KIND == FLOATS) continue;
    add_scaled(sums[m][n][i], dots[0], dots[1], tile, slice, row, token);
  }
}

// `x` and `scales` are the tokens as `quantize` or `halve` gives them; for FLOATS, `x` is f32.
KERNEL tiled(In x, In scales, In other, In routes, Values w, Out y, Constant KIND, Constant CORES,
             Constant LEAN, uint ending, uint experts, uint rows, uint width, Size tokens) {
  __shared__ Tile tile;
  uint spans = span_count(experts, tokens, TILE_TOKENS);
  if (group_id() >= spans * ((rows + TILE_ROWS - 1u) / TILE_ROWS)) return;
  Span span = span_at(routes, experts, tokens, TILE_TOKENS, group_id() % spans);
  if (span.first >= span.end) return;
  uint first_row = group_id() / spans * TILE_ROWS, base = span.expert * rows;
  const Operands of = {w, x, scales, base + first_row, base + rows, span.first, span.end, width};
  if (thread_id() < TILE_TOKENS) {
    uint token = min(span.first + thread_id(), span.end - 1u);
    tile.places[thread_id()] = result_row(routes, experts, spans, token) * rows + first_row;
  }
  if (thread_id() == 0u)
    tile.rows_left = rows - first_row, tile.tokens_left = span.end - span.first;
  uint steps = (width + SLICES * SLICE_VALUES - 1u) / (SLICES * SLICE_VALUES);

  float sums[2][4][4] = {};
  Fetched next = {};
#pragma unroll 1
  for (uint step = 0u; step <= steps; ++step) {
    if (step > 0u) stage(tile, next, of, step - 1u);
    sync();
    if (step < steps) fetch(next, of, step);
    if (step == 0u) continue;
#pragma unroll 1
    for (uint slice = 0u; slice < SLICES && warp_token() < tile.tokens_left; ++slice) {
      if constexpr (CORES != 0u) multiply_on_cores(sums, tile, slice);
      if constexpr (CORES == 0u) multiply_on_lanes(sums, tile, slice);
    }
    sync();
  }
#pragma unroll
  for (uint f = 0u; f < 32u; ++f) {
    uint n = f / 8u, m = f / 4u % 2u, i = f % 4u;
    if (row_of(m, i) >= tile.rows_left || token_of(n, i) >= tile.tokens_left) continue;
    uint token = span.first + token_of(n, i);
    float product = sums[m][n][i] * (KIND == HALVES ? load_float(scales, token) : 1.0f);
    uint at = tile.places[token_of(n, i)] + row_of(m, i);
    store_float(y, at, finish(ending, product, other, at));
  }
}

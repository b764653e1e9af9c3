// Many tokens times a matrix. A work group decodes TILE_ROWS rows into local memory, PIECES pieces
// of each at a time, and every sub-group multiplies them by OWN_TOKENS tokens of its own. A piece
// is a group of a block format, or eight floats. Lanes differ only in their rows, so a token's
// piece is one uniform load, which an Intel GPU keeps in a single register for all the lanes.
#include "endings.h"
#include "rows.hpp"
#include "spans.h"

#define TILE_ROWS 64u
#define OWN_TOKENS 8u
#define PIECES 4u
#define BOARD_WORDS 3120u

// A piece is three 16-byte units: two of values, and its scales. Neighbouring lanes read
// neighbouring units, and a spare one keeps a row's pieces on different banks.
constexpr uint OWN_ROWS = TILE_ROWS / LANES, PITCH = TILE_ROWS + 1u;
static_assert(BOARD_WORDS == 4u * 3u * PIECES * PITCH);

FUNCTION uint unit(uint row, uint piece, uint part) {
  return (part * PIECES + piece) * PITCH + row;
}

FUNCTION void stage_group(Shared board, uint row, uint piece, const Weights& w) {
  reinterpret_cast<uvec4*>(board)[unit(row, piece, 0u)] = w.sides[0];
  reinterpret_cast<uvec4*>(board)[unit(row, piece, 1u)] = w.sides[1];
  Four scales(w.scales[0], w.scales[1], w.minimums[0], w.minimums[1]);
  store_four(board, unit(row, piece, 2u), scales, 0u);
}

FUNCTION Weights staged_group(Shared board, uint row, uint piece) {
  Four scales = load_floats<4>(board, unit(row, piece, 2u));
  return {{load4(board, unit(row, piece, 0u)), load4(board, unit(row, piece, 1u))},
          {scales[0], scales[1]},
          {scales[2], scales[3]}};
}

using Sums = float[OWN_TOKENS][OWN_ROWS];

FUNCTION void add_blocks(Sums& sums, Shared board, uint piece, const Rounded (&x)[OWN_TOKENS],
                         uint format) {
#pragma unroll
  for (uint r = 0u; r < OWN_ROWS; ++r) {
    Weights w = staged_group(board, r * LANES + lane_id(), piece);
#pragma unroll
    for (uint t = 0u; t < OWN_TOKENS; ++t)
      sums[t][r] = add_group(sums[t][r], w, x[t], format, DOTS);
  }
}

FUNCTION void add_floats(Sums& sums, Shared board, uint piece, const Eight (&x)[OWN_TOKENS]) {
#pragma unroll
  for (uint r = 0u; r < OWN_ROWS; ++r) {
    uint row = r * LANES + lane_id();
    Eight w(load_floats<4>(board, unit(row, piece, 0u)),
            load_floats<4>(board, unit(row, piece, 1u)));
#pragma unroll
    for (uint t = 0u; t < OWN_TOKENS; ++t) sums[t][r] = add_dot(sums[t][r], w, x[t]);
  }
}

// Against blocks, `x` and `scales` are as the portable `quantize` gives them. Otherwise x is f32.
KERNEL tiled(In x, In scales, In other, In routes, Values w, Out y, Shared board, Constant RAGGED,
             Constant DOTS, uint board_words, uint ending, uint experts, uint rows, uint width,
             Size tokens) {
  uint spans = span_count(experts, tokens, OWN_TOKENS * SUB_GROUPS);
  if (group_id() >= spans * ((rows + TILE_ROWS - 1u) / TILE_ROWS)) return;
  uint first_row = group_id() / spans * TILE_ROWS;
  Span span = span_at(routes, experts, tokens, OWN_TOKENS * SUB_GROUPS, group_id() % spans);
  if (span.first >= span.end) return;
  uint first_token = span.first + sub_group_id() * OWN_TOKENS;
  bool blocks = kind_of(w.format) == PLANES;
  uint pieces = blocks ? width / 32u : (width + 7u) / 8u;

  Sums sums = {};
#pragma unroll 1
  for (uint first = 0u; first < pieces; first += PIECES) {
#pragma unroll 1
    for (uint turn = 0u; turn < TILE_ROWS * PIECES / THREADS; ++turn) {
      uint i = turn * THREADS + thread_id();
      uint row = span.expert * rows + least(first_row + i / PIECES, rows - 1u);
      uint at = least(first + i % PIECES, pieces - 1u);
      if (blocks) {
        Weights group = decoded(load_group(w, row * pieces + at), w.format);
        stage_group(board, i / PIECES, i % PIECES, group);
      } else {
        Eight eight = load_row<8>(w, row, 8u * at, width, RAGGED);
        store_four(board, unit(i / PIECES, i % PIECES, 0u), eight, 0u);
        store_four(board, unit(i / PIECES, i % PIECES, 1u), eight, 4u);
      }
    }
    sync();
    uint end = first_token < span.end ? least(first + PIECES, pieces) : first;
#pragma unroll 1
    for (uint at = first; at < end; ++at) {
      if (blocks) {
        Rounded own[OWN_TOKENS];
#pragma unroll
        for (uint t = 0u; t < OWN_TOKENS; ++t) {
          uint group = least(first_token + t, span.end - 1u) * pieces + at;
          Floats<2> pair = load_floats<2>(scales, group);
          own[t] = {{load4(x, 2u * group), load4(x, 2u * group + 1u)}, pair[0], pair[1]};
        }
        add_blocks(sums, board, at - first, own, w.format);
      } else {
        Eight own[OWN_TOKENS];
#pragma unroll
        for (uint t = 0u; t < OWN_TOKENS; ++t) {
          uint token = least(first_token + t, span.end - 1u);
          own[t] = load_row<8>(floats(x), token, 8u * at, width, RAGGED);
        }
        add_floats(sums, board, at - first, own);
      }
    }
    sync();
  }

  // The sums move down a place at each turn, so that the ending's code is there only once.
#pragma unroll 1
  for (uint token = first_token; token < least(first_token + OWN_TOKENS, span.end); ++token) {
    uint y_row = result_row(routes, experts, spans, token);
#pragma unroll
    for (uint r = 0u; r < OWN_ROWS; ++r) {
      uint row = first_row + r * LANES + lane_id(), at = y_row * rows + row;
      if (row < rows) store_float(y, at, finish(ending, sums[0][r], other, at));
#pragma unroll
      for (uint t = 1u; t < OWN_TOKENS; ++t) sums[t - 1u][r] = sums[t][r];
    }
  }
}

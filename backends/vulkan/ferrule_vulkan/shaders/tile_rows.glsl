// A work group's next 32 columns of TILE_ROWS weights, held in registers while the last 32 are
// multiplied. Piece i is piece i % ROW_PIECES of row i / ROW_PIECES.
#include "endings.h"
#include "pieces.glsl"
#include "spans.h"

const uint ROW_PIECES = (w_format & 15u) == PLANES ? 1u : 4u;
const uint TILE_PIECES = TILE_ROWS * ROW_PIECES;
const uint OWN_PIECES = (TILE_PIECES + THREADS - 1u) / THREADS;

Group pieces[OWN_PIECES];
Span span;
uint spans, first_row;

// Whether this work group has a tile. None has, unless there are from `fewest` to `most` tokens.
bool find_tile() {
  if (tokens < fewest || tokens > most) return false;
  spans = span_count(experts, tokens, TILE_TOKENS);
  first_row = group_id() / spans * TILE_ROWS;
  span = span_at(routes, experts, tokens, TILE_TOKENS, group_id() % spans);
  return first_row < rows && span.first < span.end;
}

uint weight_row(uint i) { return span.expert * rows + min(first_row + i, rows - 1u); }
uint token_row(uint i) { return min(span.first + i, span.end - 1u); }

void store_result(uint token, uint row, float product) {
  uint at = result_row(routes, experts, spans, token) * rows + row;
  store_float(y, at, finish(ending, product, other, at));
}

// Rows and columns past the end repeat earlier ones, so that no load waits on a branch.
void fetch_weights(uint step) {
  [[unroll]] for (uint n = 0u; n < OWN_PIECES; ++n) {
    uint i = (n * THREADS + thread_id()) % TILE_PIECES, column = step * 32u + i % ROW_PIECES * 8u;
    uint row = weight_row(i / ROW_PIECES);
    pieces[n] = load_piece(w, row, column < width ? column : 0u, width, RAGGED != 0u);
  }
}

// Whether piece i of that step is padding, which must be staged as zeros.
bool is_padding(uint i, uint step) { return step * 32u + i % ROW_PIECES * 8u >= width; }

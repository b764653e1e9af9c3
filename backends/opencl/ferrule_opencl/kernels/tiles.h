// How the matrix-matrix kernels share out their work. A work group takes a tile of rows and tokens,
// and each thread holds the sums of four rows for OWN_TOKENS tokens. Local memory is laid out by
// column, so that one vector load gives a thread its four rows, and another four of its tokens.
#include "endings.h"
#include "pieces.h"
#include "spans.h"

#define TILE_TOKENS 64u
#define THREADS_PER_ROW 2u
#define TILE_ROWS (THREADS / THREADS_PER_ROW)
#define ROW_QUADS (TILE_ROWS / 4u)
#define OWN_TOKENS (TILE_TOKENS * ROW_QUADS / THREADS)

STRUCT(Tile) {
  Span span;
  uint spans;
  uint first_row;
  uint own_quad;   // Of rows, within the tile.
  uint own_token;  // The first, within the tile. Threads with none to do are neighbours.
};

// Work groups that read the same rows are neighbours.
FUNCTION Tile find_tile(In routes, uint experts, uint tokens) {
  uint spans = span_count(experts, tokens, TILE_TOKENS);
  Tile tile = {span_at(routes, experts, tokens, TILE_TOKENS, group_id() % spans), spans,
               group_id() / spans * TILE_ROWS, thread_id() % ROW_QUADS,
               thread_id() / ROW_QUADS * OWN_TOKENS};
  return tile;
}

FUNCTION bool is_empty(Tile tile, uint rows) {
  return tile.first_row >= rows || tile.span.first >= tile.span.end;
}

// Rows and tokens past the end repeat the last.
FUNCTION uint weight_row(Tile tile, uint rows, uint i) {
  return tile.span.expert * rows + min(tile.first_row + i, rows - 1u);
}
FUNCTION uint token_row(Tile tile, uint i) { return min(tile.span.first + i, tile.span.end - 1u); }

// One token's four results, to its row of y.
FUNCTION void store_sums(Out y, In other, uint ending, Tile tile, uint rows, uint y_row,
                         float4 sums) {
  uint row = tile.first_row + 4u * tile.own_quad, at = y_row * rows + row;
#pragma unroll 1
  for (uint r = 0u; r < 4u && row + r < rows; ++r, sums = sums.yzwx) {
    store_float(y, at + r, finish(ending, sums.x, other, at + r));
  }
}

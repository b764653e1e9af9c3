// How the matrix-matrix kernels share out their work. A work group takes a tile of rows and tokens,
// and each thread holds the sums of four rows for OWN_TOKENS tokens. Local memory is laid out by
// column, so that one vector load gives a thread its four rows, and another four of its tokens.
#include "endings.h"
#include "pieces.h"

#define TILE_TOKENS 64u
#define THREADS_PER_ROW 2u
#define TILE_ROWS (THREADS / THREADS_PER_ROW)
#define ROW_QUADS (TILE_ROWS / 4u)
#define OWN_TOKENS (TILE_TOKENS * ROW_QUADS / THREADS)

STRUCT(Tile) {
  uint first_row;
  uint first_token;
  uint own_quad;   // Of rows, within the tile.
  uint own_token;  // The first, within the tile. Threads with none to do are neighbours.
};

// Work groups that read the same rows are neighbours.
FUNCTION Tile find_tile(uint tokens) {
  uint batches = (tokens + TILE_TOKENS - 1u) / TILE_TOKENS;
  Tile tile = {group_id() / batches * TILE_ROWS, group_id() % batches * TILE_TOKENS,
               thread_id() % ROW_QUADS, thread_id() / ROW_QUADS * OWN_TOKENS};
  return tile;
}

// One token's four results.
FUNCTION void store_sums(Out y, In other, uint ending, Tile tile, uint rows, uint token,
                         float4 sums) {
  uint row = tile.first_row + 4u * tile.own_quad, at = token * rows + row;
#pragma unroll 1
  for (uint r = 0u; r < 4u && row + r < rows; ++r, sums = sums.yzwx) {
    store_float(y, at + r, finish(ending, sums.x, other, at + r));
  }
}

// A work group's next 32 columns of TILE_ROWS weights, held in registers while the last 32 are
// multiplied. Piece i is piece i % ROW_PIECES of row i / ROW_PIECES.
#include "pieces.glsl"

const uint ROW_PIECES = (w_format & 15u) == PLANES ? 1u : 4u;
const uint TILE_PIECES = TILE_ROWS * ROW_PIECES;
const uint OWN_PIECES = (TILE_PIECES + THREADS - 1u) / THREADS;

Group pieces[OWN_PIECES];

// Rows and columns past the end repeat earlier ones, so that no load waits on a branch.
void fetch_weights(uint first_row, uint step) {
  [[unroll]] for (uint n = 0u; n < OWN_PIECES; ++n) {
    uint i = (n * THREADS + thread_id()) % TILE_PIECES, column = step * 32u + i % ROW_PIECES * 8u;
    uint row = min(first_row + i / ROW_PIECES, rows - 1u);
    pieces[n] = load_piece(w, row, column < width ? column : 0u, width, RAGGED != 0u);
  }
}

// Whether piece i of that step is padding, which must be staged as zeros.
bool is_padding(uint i, uint step) { return step * 32u + i % ROW_PIECES * 8u >= width; }

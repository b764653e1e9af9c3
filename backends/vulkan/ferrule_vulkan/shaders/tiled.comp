// Many tokens times a matrix, in f32, on any device. A work group of SIDE x SIDE threads decodes
// each weight once for a tile of tokens, 32 columns at a time, and a thread keeps its sums in
// registers.
#include "tile_rows.glsl"

#define SIDE 16u

const uint OWN_ROWS = TILE_ROWS / SIDE;
const uint OWN_TOKENS = TILE_TOKENS / SIDE;

// Eight quads and a spare, which keeps neighbouring rows on different banks.
shared vec4 weight_tile[TILE_ROWS][9];
shared vec4 token_tile[TILE_TOKENS][9];

const uint OWN_QUADS = TILE_TOKENS * 8u / THREADS;
vec4 fetched[OWN_QUADS];

void fetch_tokens(uint step) {
  [[unroll]] for (uint n = 0u; n < OWN_QUADS; ++n) {
    uint i = n * THREADS + thread_id(), token = token_row(i / 8u);
    fetched[n] = float_quad(x, token, step * 8u + i % 8u, width, RAGGED != 0u);
  }
}

void stage(uint step) {
  [[unroll]] for (uint n = 0u; n < OWN_PIECES; ++n) {
    uint i = n * THREADS + thread_id();
    if (i >= TILE_PIECES) continue;
    Group piece = unpacked(w, pieces[n]);
    [[unroll]] for (uint k = 0u; k < 8u / ROW_PIECES; ++k) {
      vec4 quad = piece_quad(piece, w.format, RAGGED != 0u, k);
      weight_tile[i / ROW_PIECES][i % ROW_PIECES * 2u + k] =
          ROW_PIECES > 1u && is_padding(i, step) ? vec4(0.0) : quad;
    }
  }
  [[unroll]] for (uint n = 0u; n < OWN_QUADS; ++n) {
    uint i = n * THREADS + thread_id();
    token_tile[i / 8u][i % 8u] = fetched[n];
  }
}

KERNEL tiled(In x, In other, In routes, Values w, Out y, Constant RAGGED, Constant TILE_ROWS,
             Constant TILE_TOKENS, uint ending, uint experts, uint rows, uint width, uint fewest,
             uint most, Size tokens) {
  if (!find_tile()) return;
  uint own_row = thread_id() % SIDE, own_token = thread_id() / SIDE;

  float sums[OWN_TOKENS][OWN_ROWS];
  [[unroll]] for (uint t = 0u; t < OWN_TOKENS; ++t) {
    [[unroll]] for (uint r = 0u; r < OWN_ROWS; ++r)
      sums[t][r] = 0.0;
  }
  prepare_levels(w.format);
  for (uint step = 0u, steps = (width + 31u) / 32u; step <= steps; ++step) {
    if (step > 0u) stage(step - 1u);
    barrier();
    fetch_weights(min(step, steps - 1u));
    fetch_tokens(min(step, steps - 1u));
    if (step == 0u) continue;
    [[dont_unroll]] for (uint k = 0u; k < 8u; ++k) {
      vec4 quads[OWN_TOKENS];
      [[unroll]] for (uint t = 0u; t < OWN_TOKENS; ++t) {
        quads[t] = token_tile[own_token + SIDE * t][k];
      }
      [[unroll]] for (uint r = 0u; r < OWN_ROWS; ++r) {
        vec4 weights = weight_tile[own_row + SIDE * r][k];
        [[unroll]] for (uint t = 0u; t < OWN_TOKENS; ++t) {
          sums[t][r] = add_dot(sums[t][r], weights, quads[t]);
        }
      }
    }
    barrier();
  }
  [[unroll]] for (uint t = 0u; t < OWN_TOKENS; ++t) {
    [[unroll]] for (uint r = 0u; r < OWN_ROWS; ++r) {
      uint token = span.first + own_token + SIDE * t, row = first_row + own_row + SIDE * r;
      if (token < span.end && row < rows) store_result(token, row, sums[t][r]);
    }
  }
}

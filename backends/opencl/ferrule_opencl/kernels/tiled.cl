// Many tokens times a matrix, which is decoded once for each tile of tokens, 32 columns at a time.
// With HALVES the tiles are kept as halves, which halves the traffic to local memory; the tokens
// then come from `halve`, with their factors. Products and sums are in f32 either way.
#include "tiles.h"

// Through vstore_half and vload_half, which keep the subnormals that `half` arithmetic may flush.
#if HALVES
typedef ushort4 Cells;
FUNCTION void put(__local Cells* tile, uint at, float value) {
  vstore_half_rte(value, at, (__local half*)tile);
}
FUNCTION float4 get_four(const __local Cells* tile, uint at) {
  return vloada_half4(at, (const __local half*)tile);
}
#else
typedef float4 Cells;
FUNCTION void put(__local Cells* tile, uint at, float value) { ((__local float*)tile)[at] = value; }
FUNCTION float4 get_four(const __local Cells* tile, uint at) { return tile[at]; }
#endif

// Eight columns of one row or token.
FUNCTION void stage(__local Cells* tile, uint length, uint column, uint at, float8 values) {
#pragma unroll
  for (uint i = 0u; i < 8u; ++i, values = values.s12345670) {
    put(tile, (column + i) * length + at, values.s0);
  }
}

KERNEL tiled(In x, In factors, In other, In routes, Values w, Out y, Constant RAGGED,
             Constant HALVES, uint ending, uint experts, uint rows, uint width, Size tokens) {
  __local Cells weight_tile[32u * ROW_QUADS], token_tile[32u * TILE_TOKENS / 4u];
  Tile tile = find_tile(routes, experts, tokens);
  if (is_empty(tile, rows)) return;
  Values source = make_values(x, HALVES ? F16 : WORDS, 0u);
  uint source_width = HALVES ? (width + 31u) / 32u * 32u : width;
  uint own = tile.span.first + tile.own_token;
  float4 sums[OWN_TOKENS] = {0.0f};

  // Columns past the end are zeros.
#pragma unroll 1
  for (uint first = 0u; first < width; first += 32u) {
    uint at = thread_id() % TILE_ROWS, side = thread_id() / TILE_ROWS;
#pragma unroll
    for (uint k = 0u; k < 2u; ++k) {
      uint column = 16u * side + 8u * k, row = weight_row(tile, rows, at);
      float8 values = 0.0f;
      if (first + column < width) values = load_eight(w, row, first + column, width, RAGGED);
      stage(weight_tile, TILE_ROWS, column, at, values);
    }
#pragma unroll 1
    for (uint i = thread_id(); i < 4u * TILE_TOKENS; i += THREADS) {
      uint column = i / TILE_TOKENS * 8u, t = i % TILE_TOKENS;
      uint token = token_row(tile, t);
      float8 values = 0.0f;
      if (first + column < width) {
        values = load_eight(source, token, first + column, source_width, RAGGED && !HALVES);
      }
      stage(token_tile, TILE_TOKENS, column, t, values);
    }
    sync();
#pragma unroll 4
    for (uint k = 0u; k < (own < tile.span.end ? 32u : 0u); ++k) {
      float4 weights = get_four(weight_tile, k * ROW_QUADS + tile.own_quad);
#pragma unroll
      for (uint t = 0u; t < OWN_TOKENS; t += 4u) {
        float4 values = get_four(token_tile, (k * TILE_TOKENS + tile.own_token + t) / 4u);
        sums[t] = mad(weights, values.x, sums[t]);
        sums[t + 1u] = mad(weights, values.y, sums[t + 1u]);
        sums[t + 2u] = mad(weights, values.z, sums[t + 2u]);
        sums[t + 3u] = mad(weights, values.w, sums[t + 3u]);
      }
    }
    sync();
  }
#pragma unroll
  for (uint t = 0u; t < OWN_TOKENS; ++t) {
    if (own + t >= tile.span.end) continue;
    float factor = HALVES ? load_float(factors, own + t) : 1.0f;
    uint y_row = result_row(routes, experts, tile.spans, own + t);
    store_sums(y, other, ending, tile, rows, y_row, sums[t] * factor);
  }
}

// Many tokens times a quantized matrix, by cl_khr_integer_dot_product. Codes are staged as signed
// bytes, two groups at a time, and the tokens come from `quantize`.
#include "tiles.h"

#define GROUPS THREADS_PER_ROW

STRUCT(Staged) {
  uint4 codes[GROUPS][8][ROW_QUADS];
  float4 scales[GROUPS][2][ROW_QUADS], minimums[GROUPS][2][ROW_QUADS];  // By side.
  uint4 token_codes[GROUPS][8][TILE_TOKENS / 4u];
  float2 steps[GROUPS][2][TILE_TOKENS];  // By run, with the sum of its values.
};

FUNCTION void stage_weights(__local Staged* staged, uint g, uint at, Group group, uint format) {
#pragma unroll
  for (uint k = 0u; k < 8u; ++k) {
    ((__local uint*)staged->codes[g][k])[at] = signed_codes(group, format, k);
  }
#pragma unroll
  for (uint side = 0u; side < 2u; ++side) {
    ((__local float*)staged->scales[g][side])[at] = group_scale(group, format, side);
    ((__local float*)staged->minimums[g][side])[at] = group_minimum(group, format, side);
  }
}

FUNCTION int4 four_dots(uint4 rows, uint token) {
  return (int4)(dot_4x8packed_ss_int(rows.x, token), dot_4x8packed_ss_int(rows.y, token),
                dot_4x8packed_ss_int(rows.z, token), dot_4x8packed_ss_int(rows.w, token));
}

FUNCTION float2 side_step(float step, uint4 codes) {
  int4 sums = four_dots(codes, EACH_BYTE);
  return (float2)(step, step * to_float(sums.x + sums.y + sums.z + sums.w));
}

// A run is the values that share a scale: a group, or one side of it.
FUNCTION void add_run(__private float4* sums, const __local Staged* staged, Tile tile, uint g,
                      uint side, uint words, bool minimum) {
  int4 dots[OWN_TOKENS] = {0};
#pragma unroll 2
  for (uint k = 4u * side; k < 4u * side + words; ++k) {
    uint4 rows = staged->codes[g][k][tile.own_quad];
#pragma unroll
    for (uint t = 0u; t < OWN_TOKENS; ++t) {
      uint4 four = staged->token_codes[g][k][tile.own_token / 4u + t / 4u];
      dots[t] += four_dots(rows, pick(four, t % 4u));
    }
  }
#pragma unroll
  for (uint t = 0u; t < OWN_TOKENS; ++t) {
    float2 step = staged->steps[g][side][tile.own_token + t];
    float4 scales = staged->scales[g][side][tile.own_quad] * step.x;
    sums[t] = mad(convert_float4(dots[t]), scales, sums[t]);
    if (minimum) sums[t] = mad(staged->minimums[g][side][tile.own_quad], step.y, sums[t]);
  }
}

// Groups past the end repeat the last.
KERNEL tiled_dots(In x, In factors, In other, In routes, Values w, Out y, uint ending, uint experts,
                  uint rows, uint width, Size tokens) {
  __local Staged staged;
  Tile tile = find_tile(routes, experts, tokens);
  if (is_empty(tile, rows)) return;
  uint count = width / 32u, own = tile.span.first + tile.own_token;
  uint sides = is_sided(w_format) ? 2u : 1u;
  float4 sums[OWN_TOKENS] = {0.0f};
#pragma unroll 1
  for (uint first = 0u; first < count; first += GROUPS) {
    uint at = thread_id() % TILE_ROWS, g = thread_id() / TILE_ROWS;
    uint index = weight_row(tile, rows, at) * count + min(first + g, count - 1u);
    stage_weights(&staged, g, at, load_group(w, index), w_format);
#pragma unroll 1
    for (uint i = thread_id(); i < GROUPS * TILE_TOKENS; i += THREADS) {
      uint t = i % TILE_TOKENS, g = i / TILE_TOKENS;
      uint index = token_row(tile, t) * count + min(first + g, count - 1u);
      uint4 low = load4(x, 2u * index), high = load4(x, 2u * index + 1u);
#pragma unroll
      for (uint k = 0u; k < 8u; ++k) {
        ((__local uint*)staged.token_codes[g][k])[t] = pick(k < 4u ? low : high, k % 4u);
      }
      float2 step = ((const __global float2*)factors)[index];
      staged.steps[g][0][t] = sides == 1u ? step : side_step(step.x, low);
      if (sides == 2u) staged.steps[g][1][t] = side_step(step.x, high);
    }
    sync();
#pragma unroll 1
    for (uint run = 0u; run < sides * min(count - first, GROUPS) && own < tile.span.end; ++run) {
      add_run(sums, &staged, tile, run / sides, run % sides, 8u / sides, has_minimum(w_format));
    }
    sync();
  }
#pragma unroll
  for (uint t = 0u; t < OWN_TOKENS; ++t) {
    if (own + t >= tile.span.end) continue;
    uint y_row = result_row(routes, experts, tile.spans, own + t);
    store_sums(y, other, ending, tile, rows, y_row, sums[t]);
  }
}

// Rounds each token to halves for the matrix cores, padded with zeros to a multiple of 32. A row is
// divided by a power of two first, so that no activation overflows; its factor puts that back.
#include "arithmetic.h"
#include "pieces.glsl"

vec4 gained(vec4 quad, uint k) {
  return NORMED != 0u ? quad * float_quad(gain, 0u, k, width, RAGGED != 0u) : quad;
}

KERNEL halve(In x, In gain, Out halves, Out factors, Shared board, Constant NORMED, Constant RAGGED,
             uint width, float eps, Size tokens) {
  uint token = group_id(), quads = (width + 31u) / 32u * 8u;
  if (token >= tokens) return;
  float squares = 0.0;
  uint peak = 0u;
  for (uint k = thread_id(); k < quads; k += THREADS) {
    vec4 quad = float_quad(x, token, k, width, RAGGED != 0u);
    squares += dot(quad, quad);
    uvec4 sizes = as_uint(abs(gained(quad, k)));
    peak = max(max(peak, sizes.x), max(max(sizes.y, sizes.z), sizes.w));
  }
  peak = reduce_team(board, MAXIMUM + INTEGERS, THREADS, peak);
  uint exponent = clamp(peak >> 23u, 15u, 254u) - 14u;  // The peak lands below 2^15.
  float factor = as_float(exponent << 23u), inverse = as_float(254u - exponent << 23u);
  if (NORMED != 0u) factor *= inversesqrt(sum_team(board, THREADS, squares) / float(width) + eps);
  if (thread_id() == 0u) store_float(factors, token, factor);
  for (uint k = thread_id(); k < quads; k += THREADS) {
    vec4 quad = gained(float_quad(x, token, k, width, RAGGED != 0u), k) * inverse;
    store(halves, 2u * (token * quads + k), to_half(quad.x) | to_half(quad.y) << 16u);
    store(halves, 2u * (token * quads + k) + 1u, to_half(quad.z) | to_half(quad.w) << 16u);
  }
}

// Kernels that round a product's tokens, and norm them on the way if `normed` is not 0. Each takes
// one work group for a token. If they are `picked`, `sources` has each one's row of x.
#include "arithmetic.h"

FUNCTION uint row_start(In sources, uint picked, uint width) {
  return (picked != 0u ? load(sources, group_id()) : group_id()) * width;
}

FUNCTION float gained(In x, In gain, uint normed, uint start, uint width, uint column) {
  if (column >= width) return 0.0f;
  float value = load_float(x, start + column);
  return normed != 0u ? value * load_float(gain, column) : value;
}

// To halves, padded with zeros to a multiple of 32. A token is divided by a power of two first, so
// that none overflows; its factor puts that back.
KERNEL halve(In x, In gain, In sources, Out halves, Out factors, Shared board, uint normed,
             uint picked, uint width, float eps, Size tokens) {
  if (group_id() >= tokens) return;
  uint start = row_start(sources, picked, width);
  uint peak = 0u, pairs = (width + 31u) / 32u * 16u;
  for (uint i = thread_id(); i < width; i += THREADS) {
    uint size = as_uint(fabs(gained(x, gain, normed, start, width, i)));
    if (size > peak) peak = size;
  }
  uint exponent = reduce_team(board, MAXIMUM + INTEGERS, THREADS, peak) >> 23u;
  exponent = exponent < 15u ? 1u : exponent - 14u;  // The peak lands below 2^15.
  float factor = as_float(exponent << 23u), inverse = as_float((254u - exponent) << 23u);
  if (normed != 0u) factor *= norm_factor(board, x, start, width, eps);
  if (thread_id() == 0u) store_float(factors, group_id(), factor);
  for (uint i = thread_id(); i < pairs; i += THREADS) {
    uint low = to_half(gained(x, gain, normed, start, width, 2u * i) * inverse);
    uint high = to_half(gained(x, gain, normed, start, width, 2u * i + 1u) * inverse);
    store(halves, group_id() * pairs + i, low | high << 16u);
  }
}

// To signed bytes. Each group of 32 has two floats in `scales`: its step, and the sum of its
// values.
KERNEL quantize(In x, In gain, In sources, Out codes, Out scales, Shared board, uint normed,
                uint picked, uint width, float eps, Size tokens) {
  if (group_id() >= tokens) return;
  uint start = row_start(sources, picked, width);
  float factor = normed != 0u ? norm_factor(board, x, start, width, eps) : 1.0f;
  for (uint first = 0u; first < width / 4u; first += THREADS) {
    uint four = first + thread_id(), at = group_id() * (width / 4u) + four, peak = 0u, word = 0u;
    for (uint i = 0u; i < 4u; ++i) {
      uint size = as_uint(fabs(gained(x, gain, normed, start, width, 4u * four + i)));
      if (size > peak) peak = size;
    }
    float scale = as_float(reduce_team(board, MAXIMUM + INTEGERS, 8u, peak)) / 127.0f, sum = 0.0f;
    for (uint i = 0u; i < 4u; ++i) {
      uint code = code_of(gained(x, gain, normed, start, width, 4u * four + i), inverse_of(scale));
      sum += signed_byte(code, 0u);
      word |= code << 8u * i;
    }
    sum = sum_team(board, 8u, sum);
    if (4u * four >= width) continue;
    store(codes, at, word);
    if (four % 8u < 2u)
      store_float(scales, at / 8u * 2u + four % 8u,
                  scale * factor * (four % 8u == 0u ? 1.0f : sum));
  }
}

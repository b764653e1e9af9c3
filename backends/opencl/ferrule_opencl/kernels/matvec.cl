// TOKENS tokens times up to three matrices, at the speed of memory. A team takes four rows, one in
// each component of its vectors, and its lanes read neighbouring 16-byte pieces of them. The tokens
// come straight from the cache, since a phone's local memory is no faster, and so the kernel has
// one barrier. A norm costs no pass of its own: its gain is applied on the way in, and its factor
// on the way out.
#include "endings.h"
#include "pieces.h"
#include "spans.h"
#include "teams.h"

#define ROWS 4u

STRUCT(Batch) {
  In x;
  In gain;
  uint normed;
  uint width;
  uint first;
  uint live;
  float squares[TOKENS];  // This lane's share of each.
  float4 sums[TOKENS];
};

// Tokens past the end repeat the last.
FUNCTION float8 take_eight(__private Batch* batch, uint t, uint column) {
  uint token = batch->first + min(t, batch->live - 1u);
  float8 values = load_floats(batch->x, token, column, batch->width, RAGGED);
  if (batch->normed == 0u) return values;
  batch->squares[t] = add_eight(batch->squares[t], values, values);
  return values * load_floats(batch->gain, 0u, column, batch->width, RAGGED);
}

FUNCTION uint4 four_codes(Group a, Group b, Group c, Group d, uint format, uint k) {
  return (uint4)(signed_codes(a, format, k), signed_codes(b, format, k), signed_codes(c, format, k),
                 signed_codes(d, format, k));
}

FUNCTION float4 add_codes(float4 total, uint4 codes, float4 values) {
  total = mad(convert_float4(as_int4(codes << 24u) >> 24), values.x, total);
  total = mad(convert_float4(as_int4(codes << 16u) >> 24), values.y, total);
  total = mad(convert_float4(as_int4(codes << 8u) >> 24), values.z, total);
  return mad(convert_float4(as_int4(codes) >> 24), values.w, total);
}

// Codes are summed as they are, and scaled once for each eight.
FUNCTION void add_groups(__private Batch* batch, Values w, uint4 rows, uint at) {
  uint4 places = rows * (batch->width / 32u) + at;
  Group a = load_group(w, places.x), b = load_group(w, places.y);
  Group c = load_group(w, places.z), d = load_group(w, places.w);
  uint format = w.format;
#if TOKENS == 1u
#pragma unroll
#else  // Unrolled, the loads for several tokens would spill.
#pragma unroll 1
#endif
  for (uint k = 0u; k < 8u; k += 2u) {
    uint side = k / 4u;
    float4 scales = (float4)(group_scale(a, format, side), group_scale(b, format, side),
                             group_scale(c, format, side), group_scale(d, format, side));
    float4 minimums = (float4)(group_minimum(a, format, side), group_minimum(b, format, side),
                               group_minimum(c, format, side), group_minimum(d, format, side));
    uint4 low = four_codes(a, b, c, d, format, k), high = four_codes(a, b, c, d, format, k + 1u);
#pragma unroll
    for (uint t = 0u; t < TOKENS; ++t) {
      float8 values = take_eight(batch, t, 32u * at + 4u * k);
      float4 dots = add_codes(add_codes(0.0f, low, values.lo), high, values.hi);
      batch->sums[t] = mad(dots, scales, batch->sums[t]);
      float4 four = values.lo + values.hi;
      float total = four.x + four.y + four.z + four.w;
      if (has_minimum(format)) batch->sums[t] = mad(minimums, total, batch->sums[t]);
    }
  }
}

FUNCTION void add_floats(__private Batch* batch, Values w, uint4 rows, uint column) {
  float8 a = load_eight(w, rows.x, column, batch->width, RAGGED);
  float8 b = load_eight(w, rows.y, column, batch->width, RAGGED);
  float8 c = load_eight(w, rows.z, column, batch->width, RAGGED);
  float8 d = load_eight(w, rows.w, column, batch->width, RAGGED);
#pragma unroll
  for (uint t = 0u; t < TOKENS; ++t) {
    float8 values = take_eight(batch, t, column);
    float4 sums = batch->sums[t];
    batch->sums[t] = (float4)(add_eight(sums.x, a, values), add_eight(sums.y, b, values),
                              add_eight(sums.z, c, values), add_eight(sums.w, d, values));
  }
}

// `format` is a constant where `w.format` is not, so matrices of one format share their code.
FUNCTION void multiply(__private Batch* batch, Values w, uint format, uint4 rows, uint lanes) {
  w.format = format;
  uint piece = is_planar(format) ? 32u : 8u;
#pragma unroll 1
  for (uint at = thread_id() % lanes; at * piece < batch->width; at += lanes) {
    if (is_planar(format)) add_groups(batch, w, rows, at);
    if (!is_planar(format)) add_floats(batch, w, rows, 8u * at);
  }
}

// `other` is the norm's gain or the residual. With a gate, w0 is the up matrix, and every second
// team takes the same rows of the gate, w1. Work groups that read the same rows are neighbours.
// With `experts`, TOKENS is 1, and `share` tokens read each row of x.
KERNEL matvec(In x, In other, In ids, Values w0, Values w1, Values w2, Out y0, Out y1, Out y2,
              Fault fault, Constant TOKENS, Constant RAGGED, uint experts, uint share, uint rows0,
              uint rows1, uint rows2, uint width, uint lanes, uint normed, uint ending, float eps,
              Size tokens) {
  __local float4 sums[TOKENS][THREADS];
  __local float squares[TOKENS][THREADS];
  uint batches = (tokens + TOKENS - 1u) / TOKENS, first = group_id() % batches * TOKENS;
  uint pair = ending >= GATED ? 2u : 1u, tile_rows = THREADS / lanes / pair * ROWS;
  uint tile = group_id() / batches, second = (rows0 + tile_rows - 1u) / tile_rows;
  uint third = second + (rows1 + tile_rows - 1u) / tile_rows;
  uint slot = tile < second ? 0u : tile < third ? 1u : 2u;
  uint height = slot == 0u ? rows0 : slot == 1u ? rows1 : rows2, team = thread_id() / lanes;
  uint row = (tile - (slot == 0u ? 0u : slot == 1u ? second : third)) * tile_rows;
  row += team / pair * ROWS;

  uint source = TOKENS == 1u ? first / share : first;
  Batch batch = {x, other, normed, width, source, min(tokens - first, TOKENS), {0.0f}, {0.0f}};
  Values w = slot + team % pair == 0u ? w0 : slot == 2u ? w2 : w1;
  uint4 rows = min(row + (uint4)(0u, 1u, 2u, 3u), (uint4)(height - 1u));
  if (TOKENS == 1u) rows += expert_of(ids, fault, experts, first) * rows0;
  if (w.format == w0_format) {
    multiply(&batch, w, w0_format, rows, lanes);
  } else if (w1_format != w0_format && w.format == w1_format) {
    multiply(&batch, w, w1_format, rows, lanes);
  } else if (w2_format != w0_format && w2_format != w1_format) {
    multiply(&batch, w, w2_format, rows, lanes);
  }

  uint joined = joined_lanes(lanes);
#pragma unroll
  for (uint t = 0u; t < TOKENS; ++t) {
    float4 own = batch.sums[t];
    sums[t][thread_id()] = (float4)(join_sum(own.x, joined), join_sum(own.y, joined),
                                    join_sum(own.z, joined), join_sum(own.w, joined));
    squares[t][thread_id()] = join_sum(batch.squares[t], joined);
  }
  sync();

  // A lane for each of the team's results, as far as there are lanes.
#pragma unroll 1
  for (uint n = thread_id() % (pair * lanes); n < ROWS * batch.live; n += pair * lanes) {
    uint t = n / ROWS, r = n % ROWS, start = team / pair * pair * lanes;
    if (row + r >= height) continue;
    const __local float* parts = (const __local float*)sums[t] + r;
    float product = 0.0f, gate = 0.0f, square = 0.0f;
    for (uint lane = start; lane < start + lanes; lane += joined) {
      product += parts[ROWS * lane];
      gate += parts[ROWS * (lane + (pair - 1u) * lanes)];
      square += squares[t][lane];
    }
    float factor = normed != 0u ? 1.0f / sqrt(square / to_float(width) + eps) : 1.0f;
    uint at = (first + t) * height + row + r;
    product *= factor;
    product = ending >= GATED ? gated(ending - GATED, gate * factor, product)
                              : finish(ending, product, other, at);
    store_float(slot == 0u ? y0 : slot == 1u ? y1 : y2, at, product);
  }
}

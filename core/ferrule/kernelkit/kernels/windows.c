// Kernels over [batch, height, width, channels], with one thread for each value of the result. A
// grid is `height` by `width`, and has `down` by `across` windows of `tall` by `wide` taps.
#include "arithmetic.h"

KERNEL im2col(In x, Out y, uint height, uint width, uint channels, uint down, uint across,
              uint tall, uint wide, uint stride_down, uint stride_across, uint top, uint left,
              uint gap_down, uint gap_across, Size count) {
  uint at = item_id();
  if (at >= count) return;
  uint channel = at / (tall * wide) % channels, window = at / (tall * wide) / channels;
  // A place ahead of the grid wraps round, and so is past its end too.
  uint row = window / across % down * stride_down + at / wide % tall * gap_down - top;
  uint column = window % across * stride_across + at % wide * gap_across - left;
  uint pixel = (window / across / down * height + row) * width + column, bits = 0u;
  if (row < height && column < width) bits = load(x, pixel * channels + channel);
  store(y, at, bits);
}

FUNCTION uint first_window(uint place, uint taps, uint stride) {
  return place < taps ? 0u : (place - taps) / stride + 1u;
}

// A value gathers from the windows that cover it, so nothing is atomic.
KERNEL col2im(In x, Out y, uint height, uint width, uint channels, uint down, uint across,
              uint tall, uint wide, uint stride_down, uint stride_across, uint top, uint left,
              Size count) {
  uint at = item_id();
  if (at >= count) return;
  uint pixel = at / channels, image = pixel / width / height;
  uint row = pixel / width % height + top, column = pixel % width + left;
  uint first = first_window(column, wide, stride_across);
  float total = 0.0f;
  for (uint i = first_window(row, tall, stride_down); i < down && i * stride_down <= row; ++i) {
    for (uint j = first; j < across && j * stride_across <= column; ++j) {
      uint taps = ((image * down + i) * across + j) * channels + at % channels;
      uint tap = (row - i * stride_down) * wide + column - j * stride_across;
      total += load_float(x, taps * tall * wide + tap);
    }
  }
  store_float(y, at, total);
}

KERNEL pool_windows(In x, Out y, uint height, uint width, uint channels, uint down, uint across,
                    uint tall, uint wide, uint stride_down, uint stride_across, uint op,
                    Size count) {
  uint at = item_id();
  if (at >= count) return;
  uint window = at / channels, pooled = op == MAXIMUM ? MINUS_INFINITY : 0u;
  uint row = window / across / down * height + window / across % down * stride_down;
  uint corner = row * width + window % across * stride_across;
  for (uint i = 0u; i < tall; ++i) {
    for (uint j = 0u; j < wide; ++j) {
      pooled = combine(op, pooled, load(x, (corner + i * width + j) * channels + at % channels));
    }
  }
  store(y, at, op == MAXIMUM ? pooled : as_uint(as_float(pooled) / to_float(tall * wide)));
}

// Resizes one side: from [outer, before, inner] to [outer, after, inner]. For each of `after`, the
// table has `taps` pairs of a place and a weight.
KERNEL resample(In x, In table, Out y, uint before, uint after, uint inner, uint taps, Size count) {
  uint at = item_id();
  if (at >= count) return;
  uint start = at / inner / after * before * inner + at % inner, first = at / inner % after * taps;
  float total = 0.0f;
  for (uint i = first; i < first + taps; ++i) {
    float value = load_float(x, start + load(table, 2u * i) * inner);
    total = mad(value, load_float(table, 2u * i + 1u), total);
  }
  store_float(y, at, total);
}

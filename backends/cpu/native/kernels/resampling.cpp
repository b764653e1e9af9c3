// Resizing, a line of the result at a time: down into scratch, and then across. The attributes are
// each side's count of taps, and then a place and a weight for each tap of each of their results.
#include "kernel.h"

namespace ferrule {
namespace {

// The weighted sum of `count` rows of `x`.
void blend(const float* x, int64_t width, const double* taps, int64_t count, float* out) {
  std::fill_n(out, width, 0.f);
  for (const double* tap = taps; tap < taps + 2 * count; tap += 2) {
    const float *row = x + int64_t(tap[0]) * width, weight = tap[1];
    for (int64_t i = 0; i < width; ++i) out[i] += row[i] * weight;
  }
}

}  // namespace

KERNEL(interpolate) {
  const Operand &x = call.in[0], &y = call.out[0];
  int64_t tall = call.attrs[0], wide = call.attrs[1], channels = x.width(), length = x.span(2, 4);
  const double *down = &call.attrs[2], *across = down + 2 * tall * y.shape[1];
  int64_t room = round_up(length * sizeof(float), 64);
  uint8_t* scratch = call.workers.scratch(call.workers.count() * room);
  int64_t cost = tall * length + wide * y.span(2, 4);
  parallel_rows(call.workers, y.span(0, 2), cost, [&](int64_t line, int worker) {
    auto [image, i] = std::div(line, y.shape[1]);
    auto* blended = reinterpret_cast<float*>(scratch + worker * room);
    blend(x.floats() + image * x.span(1, 4), length, down + 2 * tall * i, tall, blended);
    for (int64_t j = 0; j < y.shape[2]; ++j)
      blend(blended, channels, across + 2 * wide * j, wide,
            y.floats() + (line * y.shape[2] + j) * channels);
  });
}

}  // namespace ferrule

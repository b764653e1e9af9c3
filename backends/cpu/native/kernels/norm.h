// The RMS norm of one row, for its own kernel and for the products that it is fused into.
#pragma once

#include <cmath>

#include "simd.h"

namespace ferrule {

inline void normalize(const float* x, const float* gain, int64_t width, float eps, float* out) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats values = load_some(x + i, width - i);
    squares = fma(values, values, squares);
  }
  float factor = 1 / std::sqrt(reduce(squares, kPlus) / width + eps);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * factor * gain[i];
}

}  // namespace ferrule

// The activations of a gated linear unit. The op `glu` defines each.
#pragma once

#include "simd.h"

namespace ferrule {

// In the order of the IR's ACTIVATIONS.
enum class Activation { kSilu, kGelu, kSigmoid, kNormal, kClamped };

INLINE Floats times_sigmoid(Floats factor, Floats x) { return factor / (1.f + exp(-x)); }

// Abramowitz and Stegun's 26.2.17.
INLINE Floats normal_distribution(Floats x) {
  Floats t = 1.f / fma(max(x, -x), splat(0.2316419f), splat(1.f)), series = splat(1.330274429f);
  UNROLL for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = fma(series, t, splat(term));
  }
  Floats tail = series * t * exp(x * x * -0.5f) * 0.398942280f;
  return x < 0.f ? tail : 1.f - tail;
}

// A NaN stays.
INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }

INLINE Floats glu(Activation activation, Floats gate, Floats up) {
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(gate, gate) * up;
    case Activation::kGelu:
      return times_sigmoid(gate, gate * (gate * gate * 0.0713548163f + 1.59576912f)) * up;
    case Activation::kSigmoid:
      return times_sigmoid(up, gate);
    case Activation::kNormal:
      return normal_distribution(gate) * up;
    case Activation::kClamped:
      gate = at_most(gate, 7);
      return times_sigmoid(gate, gate * 1.702f) * (1.f - at_most(-at_most(up, 7), 7));
  }
  __builtin_unreachable();
}

}  // namespace ferrule

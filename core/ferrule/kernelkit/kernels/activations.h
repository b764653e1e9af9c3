// The activations of a gated linear unit, which share one `exp`.
#define SILU 0u
#define GELU 1u
#define SIGMOID 2u
#define NORMAL 3u
#define CLAMPED 4u

FUNCTION float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }

// With t = 1 / (1 + z / 2), erfc(z) is t * exp(this - z^2), to 1.2e-7 of itself: a Chebyshev fit.
FUNCTION float erfc_exponent(float t) {
  float sum = -1.13520398f + t * (1.48851587f + t * (-0.82215223f + t * 0.17087277f));
  sum = 0.09678418f + t * (-0.18628806f + t * (0.27886807f + t * sum));
  return -1.26551223f + t * (1.00002368f + t * (0.37409196f + t * sum));
}

FUNCTION float gated(uint activation, float gate, float up) {
  float exponent = -gate, t = 0.0f;
  if (activation == GELU) {
    exponent *= 1.5957691216f + 0.0713548163f * gate * gate;
  } else if (activation == CLAMPED) {
    gate = gate > 7.0f ? 7.0f : gate;
    up = (up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up) + 1.0f;
    exponent = -1.702f * gate;
  } else if (activation == NORMAL) {
    t = 1.0f / (1.0f + 0.3535533906f * fabs(gate));
    exponent = erfc_exponent(t) - 0.5f * gate * gate;
  }
  float power = exp(exponent), tail = 0.5f * t * power;
  if (activation == NORMAL) return (gate < 0.0f ? tail : 1.0f - tail) * up;
  return (activation == SIGMOID ? 1.0f : gate) / (1.0f + power) * up;
}

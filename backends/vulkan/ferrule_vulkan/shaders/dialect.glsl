// kernelkit's C-like subset, in GLSL. A buffer cannot be an argument here, so it is the number of
// its binding, and `load` and `store` pick the binding by comparisons that fold away.
#define In uint
#define Out uint
#define Fault uint
#define Shared uint
#define FUNCTION
#define STRUCT(name) struct name
#define UNROLLED [[unroll]]
#define to_float(x) float(x)
#define to_int(x) int(x)
#define to_uint(x) uint(x)
#define as_float(x) uintBitsToFloat(x)
#define as_uint(x) floatBitsToUint(x)
#define fabs(x) abs(x)
#define fmax(a, b) max(a, b)
#define mad(a, b, c) fma(a, b, c)
#define sync() barrier()

shared uint board_words[THREADS * SHARED_DEPTH];

uint group_id() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }

#if SUBGROUPS
// Vulkan does not tie a thread's local index to its subgroup, so it is numbered by the subgroup.
uint thread_id() { return gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID; }
#else
uint thread_id() { return gl_LocalInvocationID.x; }
#endif

uint extent(uint dim) { return dim == 0u ? 1u : extents[dim - 1u]; }
void post(Shared board, uint at, uint word) { board_words[at] = word; }
uint peek(Shared board, uint at) { return board_words[at]; }

void report(Fault fault, uint index, uint bound) {
  store(fault, 1u, index);
  store(fault, 2u, bound);
  store(fault, 0u, 1u);
}

// Without 16-bit storage, two threads may own the halves of one word.
void store_half(Out words, uint at, uint bits) {
  uint shift = at % 2u * 16u;
  replace_bits(words, at / 2u, 0xffffu << shift, bits << shift);
}

// A driver may flush subnormal halves, and a fifth of some models' scales are.
float from_half(uint bits) {
  float small = float(bits & 0x3ffu) * as_float(0x33800000u | (bits & 0x8000u) << 16u);
  return (bits & 0x7c00u) == 0u ? small : unpackHalf2x16(bits).x;
}

// Rounds to the nearest, ties to even. packHalf2x16 leaves the direction to the driver.
uint to_half(float value) {
  uint size = as_uint(value) & 0x7fffffffu, negative = as_uint(value) >> 16u & 0x8000u;
  if (size >= 0x47800000u) return negative | (size > 0x7f800000u ? 0x7e00u : 0x7c00u);
  if (size < 0x38800000u) return negative | uint(roundEven(as_float(size) * 16777216.0));
  return negative | (size - 0x38000000u + 0xfffu + (size >> 13u & 1u)) >> 13u;
}

// GLSL leaves these undefined where C gives an infinity or a NaN.
float c_sqrt(float x) {
  if (as_uint(x) == 0x7f800000u) return x;
  return x < 0.0 ? as_float(0x7fc00000u) : sqrt(x);
}

float c_log(float x) {
  if (as_uint(x) == 0x7f800000u) return x;
  return x > 0.0 ? log(x) : as_float(x == 0.0 ? 0xff800000u : 0x7fc00000u);
}

// A GPU's own sine need only be right to 11 bits, and only within one turn, while rope's angles
// reach millions. So the angle is reduced exactly, as a 32-bit fraction of a turn, by multiplying
// its mantissa by the 64 bits of 1 / 2pi that matter at its exponent.
const uint INVERSE_TURN[] = {0u,          0u,          0x28be60dbu, 0x9391054au,
                             0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u};

uint inverse_turn_from(uint bit) {
  return INVERSE_TURN[bit / 32u] << bit % 32u | INVERSE_TURN[bit / 32u + 1u] >> 1u >> ~bit % 32u;
}

// The sine of x plus some quarter turns.
float wave(float x, uint quarters) {
  uint size = as_uint(x) & 0x7fffffffu;
  if (size >= 0x7f800000u) return as_float(0x7fc00000u);
  if (size > 0x3f400000u) {
    uint mantissa = size & 0x7fffffu | 0x800000u, bit = (size >> 23u) + 64u - 150u, high, low;
    umulExtended(mantissa, inverse_turn_from(bit + 32u), high, low);
    uint phase = mantissa * inverse_turn_from(bit) + high;
    if (x < 0.0) phase = 0u - phase;
    uint nearest = phase + 0x20000000u >> 30u;
    quarters += nearest;
    x = float(int(phase - (nearest << 30u))) * (6.283185307179586 / 4294967296.0);
  }
  float s = x * x;
  float sine = x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
  float cosine = 1.0 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
  float magnitude = quarters % 2u == 0u ? sine : cosine;
  return quarters % 4u < 2u ? magnitude : -magnitude;
}

#define sqrt(x) c_sqrt(x)
#define log(x) c_log(x)
#define sin(x) wave(x, 0u)
#define cos(x) wave(x, 1u)

// Arithmetic on the bits of f32 or i32 values, and its reduction over threads. The op is an
// argument and not a constant: one branch that all threads take costs less than one more build.
#define ADD 0u
#define SUB 1u
#define MUL 2u
#define DIV 3u
#define MAXIMUM 4u
#define LESS 5u
#define EXP 6u
#define LOG 7u
#define SQRT 8u
#define SIN 9u
#define COS 10u
#define CAST 11u
#define INTEGERS 16u  // Added to an op whose operands are i32.

#define LOWEST_INT 0x80000000u
#define MINUS_INFINITY 0xff800000u

// By its bits, since GPU compilers may assume that there are no NaNs.
FUNCTION bool is_nan(uint bits) { return (bits & 0x7fffffffu) > 0x7f800000u; }

// Rounds down. On magnitudes, because GLSL leaves the remainder of a negative number undefined.
FUNCTION uint quotient(uint a, uint b) {
  if (b == 0u) return 0u;
  uint top = to_int(a) < 0 ? 0u - a : a, bottom = to_int(b) < 0 ? 0u - b : b;
  if (to_int(a ^ b) >= 0) return top / bottom;
  return 0u - top / bottom - (top % bottom != 0u ? 1u : 0u);
}

FUNCTION uint combine(uint op, uint a, uint b) {
  if (op == ADD + INTEGERS) return a + b;
  if (op == SUB + INTEGERS) return a - b;
  if (op == MUL + INTEGERS) return a * b;
  if (op == DIV + INTEGERS) return quotient(a, b);
  if (op == MAXIMUM + INTEGERS) return to_int(a) < to_int(b) ? b : a;
  if (op == LESS + INTEGERS) return to_int(a) < to_int(b) ? 1u : 0u;
  float x = as_float(a), y = as_float(b);
  if (op == ADD) return as_uint(x + y);
  if (op == SUB) return as_uint(x - y);
  if (op == MUL) return as_uint(x * y);
  if (op == DIV) return as_uint(x / y);
  bool below = !is_nan(a) && !is_nan(b) && x < y;
  if (op == LESS) return below ? 1u : 0u;
  return below || is_nan(b) ? b : a;
}

// 0 for a step so small that its inverse would overflow.
FUNCTION float inverse_of(float scale) { return scale > 1.0e-38f ? 1.0f / scale : 0.0f; }

// As the reference quantizer does: halves round away from zero.
FUNCTION uint code_of(float value, float inverse) {
  float size = floor(fabs(value * inverse) + 0.5f);
  return to_uint(to_int(value < 0.0f ? -size : size)) & 255u;
}

// Gives every thread the result for its team: `team` neighbours, a power of two. The whole work
// group must call it.
FUNCTION uint reduce_team(Shared board, uint op, uint team, uint bits) {
  uint thread = thread_id(), member = thread % team;
  post(board, thread, bits);
  sync();
  for (uint reach = team / 2u; reach > 0u; reach /= 2u) {
    if (member < reach) {
      post(board, thread, combine(op, peek(board, thread), peek(board, thread + reach)));
    }
    sync();
  }
  uint result = peek(board, thread - member);
  sync();
  return result;
}

FUNCTION float sum_team(Shared board, uint team, float value) {
  return as_float(reduce_team(board, ADD, team, as_uint(value)));
}

// What a norm multiplies a row by. The whole work group must call it.
FUNCTION float norm_factor(Shared board, In x, uint first, uint width, float eps) {
  float squares = 0.0f;
  for (uint i = thread_id(); i < width; i += THREADS) {
    float value = load_float(x, first + i);
    squares += value * value;
  }
  return 1.0f / sqrt(sum_team(board, THREADS, squares) / to_float(width) + eps);
}

// Kernels over [tokens, heads, width]: rotary positions, and writes to a paged pool.
#include "arithmetic.h"

STRUCT(Head) {
  In x;
  In cosines;
  In sines;
  uint first;        // Its first value in x.
  uint first_angle;  // Its token's first angle.
  uint pairs;
  uint adjacent;
  uint offset;
};

FUNCTION Head make_head(In x, In cosines, In sines, uint first, uint token, uint pairs,
                        uint adjacent, uint offset) {
  Head head;
  head.x = x;
  head.cosines = cosines;
  head.sines = sines;
  head.first = first;
  head.first_angle = token * pairs;
  head.pairs = pairs;
  head.adjacent = adjacent;
  head.offset = offset;
  return head;
}

FUNCTION float turned(Head head, uint column) {
  uint at = head.first + column, within = column - head.offset;  // Wraps if before the offset.
  float value = load_float(head.x, at);
  if (within >= 2u * head.pairs) return value;
  bool adjacent = head.adjacent != 0u;
  bool second = adjacent ? within % 2u == 1u : within >= head.pairs;
  uint reach = adjacent ? 1u : head.pairs;
  uint angle = head.first_angle + (adjacent ? within / 2u : second ? within - reach : within);
  float partner = second ? load_float(head.x, at - reach) : -load_float(head.x, at + reach);
  return value * load_float(head.cosines, angle) + partner * load_float(head.sines, angle);
}

KERNEL rope(In x, In cosines, In sines, Out y, uint heads, uint width, uint pairs, uint adjacent,
            uint offset, Size count) {
  uint at = item_id(), row = at / width;
  if (at >= count) return;
  Head head = make_head(x, cosines, sines, row * width, row / heads, pairs, adjacent, offset);
  store_float(y, at, turned(head, at % width));
}

FUNCTION void store_q8_0(Out pool, uint block, Head head, uint column) {
  float peak = 0.0f;
  for (uint i = 0u; i < 32u; ++i) peak = fmax(peak, fabs(turned(head, column + i)));
  float scale = peak / 127.0f, inverse = inverse_of(scale);
  store_half(pool, 17u * block, to_half(scale));
  for (uint i = 0u; i < 16u; ++i) {
    uint low = code_of(turned(head, column + 2u * i), inverse);
    uint high = code_of(turned(head, column + 2u * i + 1u), inverse);
    store_half(pool, 17u * block + 1u + i, low | high << 8u);
  }
}

FUNCTION uint nibble_of(float value, float inverse) {
  float code = floor(value * inverse + 8.5f);
  return code >= 15.0f ? 15u : code > 0.0f ? to_uint(code) : 0u;
}

// As the reference quantizer does: the first value of the largest size becomes -8.
FUNCTION void store_q4_0(Out pool, uint block, Head head, uint column) {
  float peak = 0.0f;
  for (uint i = 0u; i < 32u; ++i) {
    float value = turned(head, column + i);
    if (fabs(value) > fabs(peak)) peak = value;
  }
  float scale = peak * -0.125f, inverse = scale < 0.0f ? -inverse_of(-scale) : inverse_of(scale);
  store_half(pool, 9u * block, to_half(scale));
  for (uint i = 0u; i < 8u; ++i) {
    uint bits = 0u;
    for (uint n = 0u; n < 4u; ++n) {
      float value = turned(head, column + 2u * i + n / 2u + n % 2u * 16u);
      bits |= nibble_of(value, inverse) << 4u * n;
    }
    store_half(pool, 9u * block + 1u + i, bits);
  }
}

// A thread stores UNIT values: an f32, one or two halves, or a block of 32.
KERNEL store_rows(Out pool, In x, In slots, In cosines, In sines, Fault fault, Constant UNIT,
                  Constant FORMAT, uint heads, uint width, uint page_size, uint pairs,
                  uint adjacent, uint offset, Size capacity, Size count) {
  if (item_id() >= count) return;
  uint units = width / UNIT, row = item_id() / units, unit = item_id() % units;
  uint slot = load(slots, row / heads), column = unit * UNIT;
  if (slot >= capacity) {
    report(fault, slot, capacity);
    return;
  }
  Head head = make_head(x, cosines, sines, row * width, row / heads, pairs, adjacent, offset);
  uint at =
      ((slot / page_size * heads + row % heads) * page_size + slot % page_size) * units + unit;
  if (FORMAT == STORED_Q8_0) {
    store_q8_0(pool, at, head, column);
  } else if (FORMAT == STORED_Q4_0) {
    store_q4_0(pool, at, head, column);
  } else if (UNIT == 2u) {
    store(pool, at, to_half(turned(head, column)) | to_half(turned(head, column + 1u)) << 16u);
  } else if (FORMAT == F16) {
    store_half(pool, at, to_half(turned(head, column)));
  } else {
    store_float(pool, at, turned(head, column));
  }
}

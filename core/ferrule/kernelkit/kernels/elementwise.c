// Kernels with one thread for each value of the result.
#include "activations.h"
#include "arithmetic.h"

// Where item `at` of the result is in up to three operands, as .y, .z and .w. Each entry of `axes`
// is an axis's length and then its strides, last axis first. A rank of 0 means the same shape.
FUNCTION uvec4 locate(In axes, uint rank, uint at) {
  uvec4 found;
  found.x = at;
  found.y = found.z = found.w = rank == 0u ? at : 0u;
  for (uint i = 0u; i < rank; ++i) {
    uvec4 axis = load4(axes, i);
    uint place = found.x % axis.x;
    found.x /= axis.x;
    found.y += place * axis.y;
    found.z += place * axis.z;
    found.w += place * axis.w;
  }
  return found;
}

FUNCTION uint apply(uint op, uint bits) {
  float x = as_float(bits);
  if (op == CAST + INTEGERS) return as_uint(to_float(to_int(bits)));
  if (op == CAST) return to_uint(to_int(x));
  if (is_nan(bits)) return bits;
  if (op == EXP) return as_uint(exp(x));
  if (op == LOG) return as_uint(log(x));
  if (op == SQRT) return as_uint(sqrt(x));
  return as_uint(op == SIN ? sin(x) : cos(x));
}

KERNEL unary(In x, Out y, uint op, Size count) {
  uint at = item_id();
  if (at < count) store(y, at, apply(op, load(x, at)));
}

// In y, runs of `run` values lie a stride apart.
KERNEL decode(Values x, Out y, uint run, uint y_stride, uint y_start, Size count) {
  uint at = item_id();
  if (at < count) store(y, at / run * y_stride + y_start + at % run, load_bits(x, at));
}

KERNEL binary(In a, In b, Out y, In axes, uint rank, uint op, Size count) {
  uint at = item_id();
  if (at >= count) return;
  uvec4 from = locate(axes, rank, at);
  store(y, at, combine(op, load(a, from.y), load(b, from.z)));
}

KERNEL choose(In condition, In a, In b, Out y, In axes, uint rank, Size count) {
  uint at = item_id();
  if (at >= count) return;
  uvec4 from = locate(axes, rank, at);
  store(y, at, load(condition, from.y) != 0u ? load(a, from.z) : load(b, from.w));
}

KERNEL glu(In gate, In up, Out y, uint activation, Size count) {
  uint at = item_id();
  if (at < count) store_float(y, at, gated(activation, load_float(gate, at), load_float(up, at)));
}

KERNEL permute(In x, Out y, In axes, uint rank, Size count) {
  uint at = item_id();
  if (at < count) store(y, at, load(x, locate(axes, rank, at).y));
}

// Copies runs of `run` values, which lie a stride apart on each side.
KERNEL copy(In x, Out y, uint run, uint x_stride, uint x_start, uint y_stride, uint y_start,
            Size count) {
  uint at = item_id(), outer = at / run, within = at % run;
  if (at >= count) return;
  store(y, outer * y_stride + y_start + within, load(x, outer * x_stride + x_start + within));
}

// From [outer, rows, inner] to [outer, picks, inner].
KERNEL gather(Values table, In indices, Out y, Fault fault, uint inner, Size rows, Size picks,
              Size count) {
  uint at = item_id();
  if (at >= count) return;
  uint outer = at / inner / picks, row = load(indices, at / inner % picks);
  if (row >= rows) {
    report(fault, row, rows);
    return;
  }
  store(y, at, load_bits(table, (outer * rows + row) * inner + at % inner));
}

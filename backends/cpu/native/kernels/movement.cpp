// The primitives that move values. Those that take no weight types move 4-byte words.
#include "product.h"

namespace ferrule {
namespace {

// Decodes `length` entries of an axis, for every index of the axes before it.
void copy_range(Workers& workers, int axis, const Operand& from, int64_t from_start,
                const Operand& to, int64_t to_start, int64_t length) {
  const Format& format = format_of(from.type);
  int64_t inner = to.span(axis + 1, to.rank);
  parallel_rows(workers, to.span(0, axis), length * inner, [&](int64_t outer, int) {
    format.decode(from.data + format.bytes((outer * from.shape[axis] + from_start) * inner),
                  length * inner, to.floats() + (outer * to.shape[axis] + to_start) * inner);
  });
}

}  // namespace

KERNEL(copy) { std::copy_n(call.in[0].ints(), call.out[0].size(), call.out[0].ints()); }

KERNEL(transpose) {
  const Operand &x = call.in[0], &out = call.out[0];
  int64_t strides[kMaxRank] = {}, width = out.width();
  for (int axis = 0; axis < out.rank; ++axis)
    strides[axis] = x.span(int(call.attrs[axis]) + 1, x.rank);
  int64_t step = strides[std::max(out.rank - 1, 0)];
  parallel_rows(call.workers, out.rows(), width, [&](int64_t row, int) {
    const int32_t* from = x.ints();
    for (int64_t axis = out.rank - 2, rest = row; axis >= 0; rest /= out.shape[axis--])
      from += rest % out.shape[axis] * strides[axis];
    for (int64_t i = 0; i < width; ++i) out.ints()[row * width + i] = from[i * step];
  });
}

KERNEL(narrow) {
  int axis = call.attrs[0];
  copy_range(call.workers, axis, call.in[0], call.attrs[1], call.out[0], 0,
             call.out[0].shape[axis]);
}

KERNEL(concat) {
  int axis = call.attrs[0];
  int64_t start = 0;
  for (const Operand& part : call.in) {
    copy_range(call.workers, axis, part, 0, call.out[0], start, part.shape[axis]);
    start += part.shape[axis];
  }
}

KERNEL(gather) {
  const Operand &table = call.in[0], &indices = call.in[1];
  const Format& format = format_of(table.type);
  int axis = call.attrs[0];
  int64_t length = table.shape[axis], inner = table.span(axis + 1, table.rank);
  int64_t count = indices.size(), bytes = format.bytes(inner);
  check_indices("gather index", indices, length);
  parallel_rows(call.workers, table.span(0, axis) * count, inner, [&](int64_t at, int) {
    int64_t row = at / count * length + indices.ints()[at % count];
    float* out = call.out[0].floats() + at * inner;
    if (!table.packed) return format.decode(table.data + row * bytes, inner, out);
    int64_t width = table.width(), height = table.shape[table.rank - 2];
    for (int64_t i = 0; i < inner / width; ++i) {
      auto [matrix, own] = std::div(row * (inner / width) + i, height);
      Strips panel = format.panel(matrix_at(table, matrix), own / kPanelRows);
      format.extract(panel[own % kPanelRows / kLanes], own % kLanes, width, out + i * width);
    }
  });
}

KERNEL(scatter) {
  const Operand &pool = call.in[0], &indices = call.in[1], &rows = call.in[2];
  const Format& format = format_of(pool.type);
  int64_t width = pool.width();
  check_indices("scatter index", indices, pool.rows());
  parallel_rows(call.workers, indices.size(), width, [&](int64_t i, int) {
    format.encode(rows.floats() + i * width, width,
                  pool.data + indices.ints()[i] * format.bytes(width));
  });
}

}  // namespace ferrule

// The primitives that compute, but for matmul. Models spend little time here.
#include <cmath>
#include <limits>

#include "format.h"
#include "kernel.h"
#include "ranking.h"

namespace ferrule {
namespace {

constexpr int64_t kPiece = 1024;  // Of a row, in values.

template <class Function, class... In>
void apply_each(Function function, int64_t count, uint8_t* to, const In*... from) {
  for (int64_t i = 0; i < count; ++i) store(to + 4 * i, function(from[i]...));
}

// Stores function(inputs...) with NumPy's broadcasting. The function's types say what is loaded.
template <class... In, class Function>
void broadcast(const Call& call, Function function) {
  const Operand& out = call.out[0];
  int64_t width = out.width();
  auto row_of = [&](const Operand& x, int64_t row) {
    int64_t at = 0, stride = x.width();
    for (int back = 2; back <= x.rank; ++back) {
      int64_t length = out.shape[out.rank - back], own = x.shape[x.rank - back];
      if (own > 1) at += row % length * stride;
      row /= length;
      stride *= own;
    }
    return x.data + 4 * at;
  };
  int64_t pieces = divide_up(width, kPiece);
  parallel_rows(call.workers, out.rows() * pieces, std::min(width, kPiece), [&](int64_t task, int) {
    int64_t row = task / pieces, at = task % pieces * kPiece, count = std::min(kPiece, width - at);
    // A value that stands for a whole row is repeated, so that the loop over them vectorizes.
    int32_t repeated[sizeof...(In)][kPiece];
    auto piece_of = [&](size_t input) -> const void* {
      const uint8_t* from = row_of(call.in[input], row);
      if (call.in[input].width() == width) return from + 4 * at;
      std::fill_n(repeated[input], count, load<int32_t>(from));
      return repeated[input];
    };
    [&]<size_t... I>(std::index_sequence<I...>) {
      apply_each(function, count, out.data + 4 * (row * width + at),
                 static_cast<const In*>(piece_of(I))...);
    }(std::index_sequence_for<In...>());
  });
}

template <class Function>
void binary(const Call& call, Function function) {
  if (call.in[0].type == Type::kI32) return broadcast<int32_t, int32_t>(call, function);
  broadcast<float, float>(call, function);
}

// As in NumPy, a NaN wins.
constexpr auto kMaximum = [](auto a, auto b) { return a > b || a != a ? a : b; };

struct Quotient {
  float operator()(float a, float b) const { return a / b; }
  int32_t operator()(int32_t a, int32_t b) const {
    return b ? int64_t(std::floor(double(a) / b)) : 0;
  }
};

template <class Value, class Running, class Combine>
void reduce_axis(const Call& call, Running start, Combine combine) {
  const Operand& x = call.in[0];
  int axis = call.attrs[0];
  int64_t length = x.shape[axis], inner = x.span(axis + 1, x.rank);
  parallel_rows(call.workers, call.out[0].size(), length, [&](int64_t at, int) {
    auto* values =
        reinterpret_cast<const Value*>(x.data) + at / inner * length * inner + at % inner;
    Running running = start;
    for (int64_t i = 0; i < length; ++i) running = combine(running, Running(values[i * inner]));
    reinterpret_cast<Value*>(call.out[0].data)[at] = running;
  });
}

// Several running sums, so that none waits for another. In doubles, as other axes' sums are.
float sum_row(const float* row, int64_t width) {
  constexpr int kSums = 16;
  double sums[kSums] = {}, total = 0;
  int64_t at = 0;
  for (; at + kSums <= width; at += kSums)
    for (int i = 0; i < kSums; ++i) sums[i] += row[at + i];
  for (; at < width; ++at) total += row[at];
  for (int i = 0; width >= kSums && i < kSums; ++i) total += sums[i];
  return total;
}

}  // namespace

KERNEL(exp) {
  int64_t size = call.out[0].size();
  parallel_rows(call.workers, divide_up(size, kLanes), kLanes, [&](int64_t vector, int) {
    int64_t at = vector * kLanes;
    Floats x = load_some(call.in[0].floats() + at, size - at), y = exp(x);
    Ints beyond = max(x, -x) > 87.f;  // Where the vector form stops being exact.
    if (reduce(beyond, kPlus)) [[unlikely]] {
      for (int lane = 0; lane < kLanes; ++lane)
        if (beyond[lane]) y[lane] = std::exp(x[lane]);
    }
    store_some(call.out[0].floats() + at, y, size - at);
  });
}
KERNEL(log) {
  broadcast<float>(call, [](float x) { return std::log(x); });
}
KERNEL(sqrt) {
  broadcast<float>(call, [](float x) { return std::sqrt(x); });
}
KERNEL(sin) {
  broadcast<float>(call, [](float x) { return std::sin(x); });
}
KERNEL(cos) {
  broadcast<float>(call, [](float x) { return std::cos(x); });
}

KERNEL(add) { binary(call, kPlus); }
KERNEL(sub) {
  binary(call, [](auto a, auto b) { return a - b; });
}
KERNEL(mul) {
  binary(call, [](auto a, auto b) { return a * b; });
}
KERNEL(div) { binary(call, Quotient()); }
KERNEL(maximum) { binary(call, kMaximum); }
KERNEL(less) {
  binary(call, [](auto a, auto b) { return int32_t(a < b); });
}

KERNEL(where) {
  broadcast<int32_t, int32_t, int32_t>(
      call, [](int32_t test, int32_t a, int32_t b) { return test ? a : b; });
}

KERNEL(cast) {
  const Operand &x = call.in[0], &out = call.out[0];
  if (out.type == Type::kI32)
    return broadcast<float>(call, [](float value) { return int32_t(value); });
  if (x.type == Type::kI32)
    return broadcast<int32_t>(call, [](int32_t value) { return float(value); });
  const Format& format = format_of(x.type);
  int64_t width = x.width();
  parallel_rows(call.workers, x.rows(), width, [&](int64_t row, int) {
    format.decode(x.data + row * format.bytes(width), width, out.floats() + row * width);
  });
}

KERNEL(reduce_sum) {
  if (call.in[0].type == Type::kI32) return reduce_axis<int32_t>(call, 0, kPlus);
  const Operand& x = call.in[0];
  if (call.attrs[0] < x.rank - 1) return reduce_axis<float>(call, 0.0, kPlus);
  parallel_rows(call.workers, x.rows(), x.width(), [&](int64_t row, int) {
    call.out[0].floats()[row] = sum_row(x.floats() + row * x.width(), x.width());
  });
}

KERNEL(reduce_max) {
  if (call.in[0].type == Type::kI32) return reduce_axis<int32_t>(call, INT32_MIN, kMaximum);
  reduce_axis<float>(call, -std::numeric_limits<float>::infinity(), kMaximum);
}

KERNEL(top_k) {
  const Operand &x = call.in[0], &out = call.out[0];
  int64_t width = x.width(), k = out.width();
  auto* keys = reinterpret_cast<int64_t*>(call.workers.scratch(8 * width * call.workers.count()));
  parallel_rows(call.workers, x.rows(), width, [&](int64_t row, int worker) {
    rank_largest(x.floats() + row * width, width, k, keys + worker * width, out.ints() + row * k);
  });
}

}  // namespace ferrule

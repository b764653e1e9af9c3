// The primitives that compute, but for matmul. Models spend little time here.
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "format.h"
#include "kernel.h"

namespace ferrule {
namespace {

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
  [&]<size_t... I>(std::index_sequence<I...>) {
    std::array<int64_t, sizeof...(In)> steps = {(call.in[I].width() > 1 ? 4 : 0)...};
    parallel_rows(call.workers, out.rows(), width, [&](int64_t row, int) {
      std::array<const uint8_t*, sizeof...(In)> from = {row_of(call.in[I], row)...};
      uint8_t* to = out.data + 4 * row * width;
      for (int64_t i = 0; i < width; ++i)
        store(to + 4 * i, function(load<In>(from[I] + i * steps[I])...));
    });
  }(std::index_sequence_for<In...>());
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

}  // namespace

KERNEL(exp) {
  broadcast<float>(call, [](float x) { return std::exp(x); });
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
  reduce_axis<float>(call, 0.0, kPlus);
}

KERNEL(reduce_max) {
  if (call.in[0].type == Type::kI32) return reduce_axis<int32_t>(call, INT32_MIN, kMaximum);
  reduce_axis<float>(call, -std::numeric_limits<float>::infinity(), kMaximum);
}

KERNEL(top_k) {
  const Operand &x = call.in[0], &out = call.out[0];
  int64_t width = x.width(), k = out.width();
  auto* scratch =
      reinterpret_cast<int32_t*>(call.workers.scratch(4 * width * call.workers.count()));
  parallel_rows(call.workers, x.rows(), width, [&](int64_t row, int worker) {
    const float* values = x.floats() + row * width;
    auto rank = [&](int32_t i) {  // A NaN comes last.
      return std::tuple(std::isnan(values[i]), std::isnan(values[i]) ? 0 : -values[i], i);
    };
    int32_t* order = scratch + worker * width;
    std::iota(order, order + width, 0);
    std::partial_sort(order, order + k, order + width,
                      [&](int32_t a, int32_t b) { return rank(a) < rank(b); });
    std::copy_n(order, k, out.ints() + row * k);
  });
}

}  // namespace ferrule

// One product of tokens with some matrices, or stacks of them, which have the tokens' width. The
// tokens are normed and rounded once for each weight type; then a task takes one panel of weights
// past a block of tokens.
#pragma once

#include <functional>
#include <vector>

#include "format.h"
#include "kernel.h"
#include "norm.h"

namespace ferrule {

// One matrix of a stack. A matrix is a stack of one.
inline Operand matrix_at(const Operand& stack, int64_t index) {
  int64_t rows = stack.shape[stack.rank - 2], bytes = format_of(stack.type).bytes(stack.width());
  int64_t stride = (stack.packed ? round_up(rows, kPanelRows) : rows) * bytes;
  return {stack.data + index * stride, stack.type, stack.packed, 2, {rows, stack.width()}};
}

inline int64_t panels_of(const Operand& w) { return divide_up(w.shape[w.rank - 2], kPanelRows); }

inline void pack_panel(const Operand& w, int64_t index, Strips into) {
  const Format& format = format_of(w.type);
  int64_t first = index * kPanelRows;
  format.pack(w.data + first * format.bytes(w.width()),
              std::min<int64_t>(kPanelRows, w.rows() - first), w.width(), into);
}

class Product {
 public:
  static constexpr int64_t kBlockTokens = 256;

  struct Norm {
    const float* gain;
    float eps;
  };

  // `places` reorders the tokens: it has the same number of entries for each row of `x`, and the
  // row becomes each of those tokens.
  Product(Workers& workers, const Operand& x, std::span<const Operand> weights, Norm norm = {},
          std::span<const int32_t> places = {})
      : weights_(weights), tokens_(places.empty() ? x.rows() : places.size()), columns_(x.width()) {
    int64_t shared = 0, packing = 0, copies = tokens_ / x.rows();
    for (const Operand& w : weights) {
      const Format& format = format_of(w.type);
      if (!w.packed) packing = std::max(packing, kPanelRows * format.bytes(columns_));
      if (find(format)) continue;
      prepared_.push_back({&format, shared});
      shared += round_up(tokens_ * format.token_bytes(columns_), 64);
    }
    private_bytes_ =
        round_up(kPackingAt + std::max<int64_t>(packing, columns_ * sizeof(float)), 64);
    shared_ = workers.scratch(shared + workers.count() * private_bytes_);
    private_ = shared_ + shared;
    parallel_rows(workers, x.rows(), columns_, [&](int64_t index, int worker) {
      const float* row = x.floats() + index * columns_;
      if (norm.gain) {
        auto* normed = reinterpret_cast<float*>(own(worker) + kPackingAt);
        normalize(row, norm.gain, columns_, norm.eps, normed);
        row = normed;
      }
      int64_t token = places.empty() ? index : places[index * copies];
      for (const Prepared& prepared : prepared_) {
        prepared.format->prepare(row, token, activations(prepared));
        for (int64_t copy = 1; copy < copies; ++copy)
          prepared.format->copy(activations(prepared), token, places[index * copies + copy]);
      }
    });
  }

  struct Task {
    int64_t panel, first, count;
    int worker;
    int64_t matrix = 0;
  };

  // Gives sums[task.count][32] for one of the weights, in the worker's buffer 0 or 1.
  const float* multiply(size_t which, const Task& task, int buffer = 0) const {
    Operand w = matrix_at(weights_[which], task.matrix);
    const Format& format = format_of(w.type);
    uint8_t* scratch = own(task.worker);
    Strips panel = format.panel(w, task.panel);
    if (!w.packed) {
      panel = {scratch + kPackingAt, kLanes * format.bytes(columns_)};
      pack_panel(w, task.panel, panel);
    }
    auto* sums = reinterpret_cast<float*>(scratch + kUnpackedBytes + buffer * kSumsBytes);
    std::fill_n(sums, task.count * kPanelRows, 0.f);
    format.multiply(panel, activations(*find(format)), task.first, task.count, sums, scratch);
    return sums;
  }

 private:
  // A worker's scratch: an unpacked chunk, two buffers of sums, then a packed panel or a normed
  // row.
  static constexpr int64_t kSumsBytes = kBlockTokens * kPanelRows * sizeof(float);
  static constexpr int64_t kPackingAt = kUnpackedBytes + 2 * kSumsBytes;

  struct Prepared {
    const Format* format;
    int64_t offset;
  };

  const Prepared* find(const Format& format) const {
    for (const Prepared& prepared : prepared_)
      if (prepared.format == &format) return &prepared;
    return nullptr;
  }
  Activations activations(const Prepared& prepared) const {
    return {shared_ + prepared.offset, tokens_, columns_};
  }
  uint8_t* own(int worker) const { return private_ + worker * private_bytes_; }

  std::span<const Operand> weights_;
  int64_t tokens_, columns_, private_bytes_;
  std::vector<Prepared> prepared_;
  uint8_t *shared_, *private_;
};

// One vector of a task's results.
struct Result {
  int64_t token, sum, at;  // `sum` is its index in the task's sums, and `at` in the output.
  int64_t lanes;           // Those that count.
};

// Stores value(Result) for all of a task. A token's goes to the row `row_of(token)` of `out`.
template <class Value, class Row = std::identity>
INLINE void finish(const Product::Task& task, const Operand& out, Value value, Row row_of = {}) {
  int64_t width = out.width(), column = task.panel * kPanelRows;
  int64_t rows = std::min<int64_t>(kPanelRows, width - column);
  for (int64_t t = 0; t < task.count; ++t) {
    int64_t token = task.first + t, start = row_of(token) * width + column;
    for (int64_t row = 0; row < rows; row += kLanes) {
      Result result{token, t * kPanelRows + row, start + row, rows - row};
      store_some(out.floats() + result.at, value(result), result.lanes);
    }
  }
}

}  // namespace ferrule

// Matrix products and their fusions. The tokens are normed and rounded once for each weight type;
// then each task takes one panel of weights past a block of tokens, and finishes its outputs.
#include <vector>

#include "format.h"
#include "kernel.h"
#include "norm.h"

namespace ferrule {
namespace {

void pack_panel(const Operand& w, int64_t index, Strips into) {
  const Format& format = format_of(w.type);
  int64_t first = index * kPanelRows;
  format.pack(w.data + first * format.bytes(w.width()),
              std::min<int64_t>(kPanelRows, w.rows() - first), w.width(), into);
}

// One product of tokens with some matrices, all of which have the tokens' width.
class Product {
 public:
  struct Norm {
    const float* gain;
    float eps;
  };

  Product(Workers& workers, const Operand& x, std::span<const Operand> weights, Norm norm = {})
      : workers_(workers), weights_(weights), tokens_(x.rows()), columns_(x.width()) {
    int64_t shared = 0, packing = 0;
    for (const Operand& w : weights) {
      const Format& format = format_of(w.type);
      if (!w.packed) packing = std::max(packing, kPanelRows * format.bytes(columns_));
      if (find(format)) continue;
      rounded_.push_back({&format, shared});
      shared += round_up(tokens_ * format.token_bytes(columns_), 64);
    }
    private_bytes_ =
        round_up(kPackingAt + std::max<int64_t>(packing, columns_ * sizeof(float)), 64);
    shared_ = workers.scratch(shared + workers.count() * private_bytes_);
    private_ = shared_ + shared;
    parallel_rows(workers, tokens_, columns_, [&](int64_t token, int worker) {
      const float* row = x.floats() + token * columns_;
      if (norm.gain) {
        auto* normed = reinterpret_cast<float*>(own(worker) + kPackingAt);
        normalize(row, norm.gain, columns_, norm.eps, normed);
        row = normed;
      }
      for (const Rounded& rounded : rounded_)
        rounded.format->prepare(row, token, activations(rounded));
    });
  }

  struct Task {
    int64_t panel, first, count;
    int worker;
  };

  // Calls `body` for each of `panels` panels and each block of tokens. Blocks are as long as they
  // can be, since a panel is unpacked once for each, but short enough to keep every worker busy.
  template <class Body>
  void each(int64_t panels, const Body& body) const {
    int64_t wanted = divide_up(4 * workers_.count(), panels);
    int64_t length = std::clamp<int64_t>(round_up(divide_up(tokens_, wanted), 8), 32, kBlockTokens);
    parallel(workers_, panels * divide_up(tokens_, length), [&](int64_t task, int worker) {
      int64_t first = task / panels * length;
      body(Task{task % panels, first, std::min(length, tokens_ - first), worker});
    });
  }

  // Gives sums[task.count][32] for one of the weights, in the worker's buffer 0 or 1.
  const float* multiply(size_t which, const Task& task, int buffer = 0) const {
    const Operand& w = weights_[which];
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

  static int64_t panels_of(const Operand& w) { return divide_up(w.rows(), kPanelRows); }

 private:
  static constexpr int64_t kBlockTokens = 256;
  // A worker's scratch: an unpacked chunk, two buffers of sums, then a packed panel or a normed
  // row.
  static constexpr int64_t kSumsBytes = kBlockTokens * kPanelRows * sizeof(float);
  static constexpr int64_t kPackingAt = kUnpackedBytes + 2 * kSumsBytes;

  struct Rounded {
    const Format* format;
    int64_t offset;
  };

  const Rounded* find(const Format& format) const {
    for (const Rounded& rounded : rounded_)
      if (rounded.format == &format) return &rounded;
    return nullptr;
  }
  Activations activations(const Rounded& rounded) const {
    return {shared_ + rounded.offset, tokens_, columns_};
  }
  uint8_t* own(int worker) const { return private_ + worker * private_bytes_; }

  Workers& workers_;
  std::span<const Operand> weights_;
  int64_t tokens_, columns_, private_bytes_;
  std::vector<Rounded> rounded_;
  uint8_t *shared_, *private_;
};

// Stores value(index in the task's sums, index in `out`, lanes that count) for all of a task.
template <class Value>
INLINE void finish(const Product::Task& task, const Operand& out, Value value) {
  int64_t width = out.width(), column = task.panel * kPanelRows;
  int64_t rows = std::min<int64_t>(kPanelRows, width - column);
  for (int64_t t = 0; t < task.count; ++t) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      int64_t at = (task.first + t) * width + column + row;
      store_some(out.floats() + at, value(t * kPanelRows + row, at, rows - row), rows - row);
    }
  }
}

void project(Workers& workers, const Operand& x, std::span<const Operand> weights,
             std::span<const Operand> outs, Product::Norm norm = {}) {
  Product product(workers, x, weights, norm);
  int64_t panels = 0;
  for (const Operand& w : weights) panels += Product::panels_of(w);
  product.each(panels, [&](Product::Task task) {
    size_t which = 0;
    for (; task.panel >= Product::panels_of(weights[which]); ++which)
      task.panel -= Product::panels_of(weights[which]);
    const float* sums = product.multiply(which, task);
    finish(task, outs[which], [&](int64_t i, int64_t, int64_t) { return load<Floats>(sums + i); });
  });
}

// One matrix of a batch.
Operand matrix_at(const Operand& batch, int64_t index) {
  int64_t rows = batch.shape[batch.rank - 2], bytes = format_of(batch.type).bytes(batch.width());
  return {batch.data + index * rows * bytes, batch.type, false, 2, {rows, batch.width()}};
}

}  // namespace

// Packs some of a matrix's rows, from the row that the attribute gives, into the whole.
KERNEL(pack) {
  const Operand& rows = call.in[0];
  int64_t first = int64_t(call.attrs[0]) / kPanelRows;
  parallel(call.workers, Product::panels_of(rows), [&](int64_t panel, int) {
    pack_panel(rows, panel, format_of(rows.type).panel(call.out[0], first + panel));
  });
}

KERNEL(matmul) {
  const Operand &x = call.in[0], &w = call.in[1];
  if (w.rank == 2) return project(call.workers, x, {&w, 1}, call.out);
  for (int64_t i = 0; i < w.span(0, w.rank - 2); ++i) {
    Operand matrix = matrix_at(w, i), out = matrix_at(call.out[0], i);
    project(call.workers, matrix_at(x, i), {&matrix, 1}, {&out, 1});
  }
}

KERNEL(norm_matmul) {
  Product::Norm norm{call.in[1].floats(), float(call.attrs[0])};
  project(call.workers, call.in[0], call.in.subspan(2), call.out, norm);
}

KERNEL(norm_glu) {
  Product::Norm norm{call.in[1].floats(), float(call.attrs[0])};
  Product product(call.workers, call.in[0], call.in.subspan(2), norm);
  product.each(Product::panels_of(call.in[2]), [&](const Product::Task& task) {
    const float *gate = product.multiply(0, task, 0), *up = product.multiply(1, task, 1);
    finish(task, call.out[0], [&](int64_t i, int64_t, int64_t) {
      return glu(load<Floats>(gate + i), load<Floats>(up + i));
    });
  });
}

KERNEL(matmul_add) {
  const float* residual = call.in[1].floats();
  Product product(call.workers, call.in[0], call.in.subspan(2));
  product.each(Product::panels_of(call.in[2]), [&](const Product::Task& task) {
    const float* sums = product.multiply(0, task);
    finish(task, call.out[0], [&](int64_t i, int64_t at, int64_t count) {
      return load_some(residual + at, count) + load<Floats>(sums + i);
    });
  });
}

}  // namespace ferrule

// Matrix products and their fusions.
#include "gates.h"
#include "product.h"

namespace ferrule {
namespace {

// Calls `body` for each of `panels` panels and each block of tokens. Blocks are as long as they
// can be, since a panel is unpacked once for each, but short enough to keep every worker busy.
template <class Body>
void each_task(Workers& workers, int64_t tokens, int64_t panels, const Body& body) {
  int64_t wanted = divide_up(4 * workers.count(), panels);
  int64_t length =
      std::clamp<int64_t>(round_up(divide_up(tokens, wanted), 8), 32, Product::kBlockTokens);
  parallel(workers, panels * divide_up(tokens, length), [&](int64_t task, int worker) {
    int64_t first = task / panels * length;
    body(Product::Task{task % panels, first, std::min(length, tokens - first), worker});
  });
}

void project(Workers& workers, const Operand& x, std::span<const Operand> weights,
             std::span<const Operand> outs, Product::Norm norm = {}) {
  Product product(workers, x, weights, norm);
  int64_t panels = 0;
  for (const Operand& w : weights) panels += panels_of(w);
  each_task(workers, x.rows(), panels, [&](Product::Task task) {
    size_t which = 0;
    for (; task.panel >= panels_of(weights[which]); ++which)
      task.panel -= panels_of(weights[which]);
    const float* sums = product.multiply(which, task);
    finish(task, outs[which], [&](Result result) { return load<Floats>(sums + result.sum); });
  });
}

}  // namespace

// Packs some rows into the whole. The attributes give their matrix in it, and the first of them.
KERNEL(pack) {
  const Operand &rows = call.in[0], matrix = matrix_at(call.out[0], call.attrs[0]);
  int64_t first = int64_t(call.attrs[1]) / kPanelRows;
  parallel(call.workers, panels_of(rows), [&](int64_t panel, int) {
    pack_panel(matrix_at(rows, 0), panel, format_of(rows.type).panel(matrix, first + panel));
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
  auto activation = Activation(call.attrs[1]);
  each_task(call.workers, call.in[0].rows(), panels_of(call.in[2]), [&](Product::Task task) {
    const float *gate = product.multiply(0, task, 0), *up = product.multiply(1, task, 1);
    finish(task, call.out[0], [&](Result result) {
      return glu(activation, load<Floats>(gate + result.sum), load<Floats>(up + result.sum));
    });
  });
}

KERNEL(matmul_add) {
  const float* residual = call.in[1].floats();
  Product product(call.workers, call.in[0], call.in.subspan(2));
  each_task(call.workers, call.in[0].rows(), panels_of(call.in[2]), [&](Product::Task task) {
    const float* sums = product.multiply(0, task);
    finish(task, call.out[0], [&](Result result) {
      return load_some(residual + result.at, result.lanes) + load<Floats>(sums + result.sum);
    });
  });
}

}  // namespace ferrule

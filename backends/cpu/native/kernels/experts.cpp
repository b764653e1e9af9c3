// Products with a mixture of experts.
#include <memory>

#include "choices.h"
#include "gates.h"
#include "product.h"

namespace ferrule {
namespace {

// Each task is one panel of one block. `values(task)` gives a function for `finish`, and `row_of`
// a sorted choice's row of `out`.
template <class Values, class Row>
void project_choices(Workers& workers, const Choices& choices, const Operand& out,
                     const Values& values, Row row_of) {
  int64_t panels = divide_up(out.width(), kPanelRows);
  parallel(workers, choices.blocks.size() * panels, [&](int64_t index, int worker) {
    Product::Task task = choices.blocks[index / panels].task(index % panels, worker);
    finish(task, out, values(task), row_of);
  });
}

// The inputs are (x, ids, stacks...).
template <class Values>
void project_tokens(const Call& call, const Values& values) {
  Choices choices(call.in[1], call.in[2].shape[0]);
  Product product(call.workers, call.in[0], call.in.subspan(2), {}, choices.places);
  project_choices(call.workers, choices, call.out[0], std::bind_front(values, std::cref(product)),
                  [&](int64_t place) { return choices.sorted[place]; });
}

constexpr auto kPlainProduct = [](const Product& product, const Product::Task& task) {
  return [sums = product.multiply(0, task)](Result r) { return load<Floats>(sums + r.sum); };
};

// Adds each choice's product, times its weight, to its token's row. The choices are taken in their
// sorted order, so a token's experts are summed by their ids, whatever else is in the batch.
class WeightedSum {
 public:
  explicit WeightedSum(const Call& call)
      : workers_(call.workers),
        out_(call.out[0]),
        weights_(call.in[2].floats()),
        slots_(call.in[1].width()),
        choices_(call.in[1], call.in[3].shape[0]),
        product_(workers_, call.in[0], call.in.subspan(3), {}, choices_.places) {}

  // For a few tokens, which wait for memory: a worker reads whole experts, from end to end.
  void by_experts() const {
    int64_t count = choices_.sorted.size(), width = out_.width();
    auto terms = std::make_unique_for_overwrite<float[]>(count * width);
    Operand all{reinterpret_cast<uint8_t*>(terms.get()), Type::kF32, false, 2, {count, width}};
    project_choices(workers_, choices_, all, std::bind_front(kPlainProduct, std::cref(product_)),
                    std::identity());
    clear(0, width);
    for (int64_t place = 0; place < count; ++place) {
      each_vector(width, [&](int64_t column, int64_t lanes) {
        Result result{place, place * width + column, token_of(place) * width + column, lanes};
        store_some(out_.floats() + result.at, added(terms.get(), result), lanes);
      });
    }
  }

  // For many, whose terms would not stay in the cache: a task owns some columns of the output.
  void by_columns() const {
    int64_t panels = divide_up(out_.width(), kPanelRows);
    int64_t length = divide_up(panels, 2 * workers_.count());
    parallel(workers_, divide_up(panels, length), [&](int64_t index, int worker) {
      int64_t first = index * length, end = std::min(panels, first + length);
      clear(first * kPanelRows, std::min(out_.width(), end * kPanelRows));
      for (const Choices::Block& block : choices_.blocks) {
        for (int64_t panel = first; panel < end; ++panel) {
          const float* sums = product_.multiply(0, block.task(panel, worker));
          finish(
              block.task(panel, worker), out_, [&](Result result) { return added(sums, result); },
              [&](int64_t place) { return token_of(place); });
        }
      }
    });
  }

 private:
  int64_t token_of(int64_t place) const { return choices_.sorted[place] / slots_; }

  INLINE Floats added(const float* terms, Result result) const {
    return fma(load_some(terms + result.sum, result.lanes),
               splat(weights_[choices_.sorted[result.token]]),
               load_some(out_.floats() + result.at, result.lanes));
  }

  void clear(int64_t first, int64_t end) const {
    for (int64_t token = 0; token < out_.shape[0]; ++token)
      std::fill_n(out_.floats() + token * out_.width() + first, end - first, 0.f);
  }

  Workers& workers_;
  const Operand& out_;
  const float* weights_;
  const int32_t slots_;
  const Choices choices_;
  const Product product_;
};

}  // namespace

KERNEL(expert_matmul) { project_tokens(call, kPlainProduct); }

KERNEL(expert_glu) {
  auto activation = Activation(call.attrs[0]);
  project_tokens(call, [&](const Product& product, const Product::Task& task) {
    const float *gate = product.multiply(0, task, 0), *up = product.multiply(1, task, 1);
    return [=](Result result) {
      return glu(activation, load<Floats>(gate + result.sum), load<Floats>(up + result.sum));
    };
  });
}

KERNEL(expert_sum) {
  constexpr int64_t kFewChoices = 64;
  WeightedSum sum(call);
  call.in[1].size() <= kFewChoices ? sum.by_experts() : sum.by_columns();
}

}  // namespace ferrule

// A mixture of experts. A choice is one slot of one token. The choices are sorted by expert, so
// each expert's weights are read once for all of its tokens.
#include <numeric>

#include "gates.h"
#include "product.h"
#include "ranking.h"

namespace ferrule {
namespace {

struct Choices {
  Choices(const Operand& ids, int64_t experts) : places(ids.size()), sorted(ids.size()) {
    check_indices("expert", ids, experts);
    std::vector<int32_t> next(experts + 1);
    for (int32_t expert : std::span(ids.ints(), places.size())) ++next[expert + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (int64_t at = next[expert]; at < next[expert + 1]; at += Product::kBlockTokens)
        blocks.push_back({expert, at, std::min(Product::kBlockTokens, next[expert + 1] - at)});
    }
    for (size_t choice = 0; choice < places.size(); ++choice)
      sorted[places[choice] = next[ids.ints()[choice]]++] = choice;
  }

  // Some of the sorted choices, which are all of one expert.
  struct Block {
    int64_t expert, first, count;

    Product::Task task(int64_t panel, int worker) const {
      return {panel, first, count, worker, expert};
    }
  };

  std::vector<int32_t> places, sorted;  // Each undoes the other.
  std::vector<Block> blocks;
};

// The inputs are (x, ids, stacks...). `values(product, task)` gives a function for `finish`.
template <class Values>
void project_choices(const Call& call, const Values& values) {
  const Operand& stack = call.in[2];
  Choices choices(call.in[1], stack.shape[0]);
  Product product(call.workers, call.in[0], call.in.subspan(2), {}, choices.places);
  int64_t panels = panels_of(stack);
  parallel(call.workers, choices.blocks.size() * panels, [&](int64_t index, int worker) {
    Product::Task task = choices.blocks[index / panels].task(index % panels, worker);
    finish(task, call.out[0], values(product, task),
           [&](int64_t place) { return choices.sorted[place]; });
  });
}

void softmax(const float* logits, int64_t count, float* scores) {
  float peak = *std::max_element(logits, logits + count), total = 0;
  for (int64_t i = 0; i < count; i += kLanes)
    store(scores + i, exp(load_some(logits + i, count - i) - peak));
  for (int64_t i = 0; i < count; ++i) total += scores[i];
  for (int64_t i = 0; i < count; ++i) scores[i] /= total;
}

void sigmoid(const float* logits, int64_t count, float* scores) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(scores + i, times_sigmoid(splat(1.f), load_some(logits + i, count - i)));
}

}  // namespace

KERNEL(route) {
  constexpr float kLeastTotal = 0x1p-14f;
  constexpr std::array kScorings = {softmax, sigmoid};  // In the order of the IR's SCORINGS.
  int64_t experts = call.in[0].width(), k = call.out[0].width(), room = round_up(experts, 16);
  int64_t own = room * (sizeof(int64_t) + 2 * sizeof(float));
  uint8_t* scratch = call.workers.scratch(own * call.workers.count());
  parallel_rows(call.workers, call.in[0].rows(), 8 * experts, [&](int64_t token, int worker) {
    auto* keys = reinterpret_cast<int64_t*>(scratch + worker * own);
    float *scores = reinterpret_cast<float*>(keys + room), *biased = scores + room;
    const float* ranked = call.in[0].floats() + token * experts;
    kScorings[call.attrs[1]](ranked, experts, scores);
    if (call.in.size() > 1) {
      std::transform(scores, scores + experts, call.in[1].floats(), biased, kPlus);
      ranked = biased;
    }
    int32_t* ids = call.out[0].ints() + token * k;
    rank_largest(ranked, experts, k, keys, ids);
    float total = 0, scale = call.attrs[3];
    for (int64_t slot = 0; slot < k; ++slot) total += scores[ids[slot]];
    if (call.attrs[2]) scale /= std::max(total, kLeastTotal);
    for (int64_t slot = 0; slot < k; ++slot)
      call.out[1].floats()[token * k + slot] = scores[ids[slot]] * scale;
  });
}

KERNEL(expert_matmul) {
  project_choices(call, [](const Product& product, const Product::Task& task) {
    return [sums = product.multiply(0, task)](Result r) { return load<Floats>(sums + r.sum); };
  });
}

KERNEL(expert_glu) {
  auto activation = Activation(call.attrs[0]);
  project_choices(call, [&](const Product& product, const Product::Task& task) {
    const float *gate = product.multiply(0, task, 0), *up = product.multiply(1, task, 1);
    return [=](Result result) {
      return glu(activation, load<Floats>(gate + result.sum), load<Floats>(up + result.sum));
    };
  });
}

// A task owns some columns of the output, and adds every expert's share to them. So a token's
// experts are summed in the order of their ids, whatever else is in the batch.
KERNEL(expert_sum) {
  const Operand &ids = call.in[1], &stack = call.in[3], &out = call.out[0];
  const float* weights = call.in[2].floats();
  Choices choices(ids, stack.shape[0]);
  Product product(call.workers, call.in[0], {&stack, 1}, {}, choices.places);
  int64_t panels = panels_of(stack), length = divide_up(panels, 4 * call.workers.count());
  uint32_t slots = ids.width();
  parallel(call.workers, divide_up(panels, length), [&](int64_t index, int worker) {
    int64_t first = index * length, end = std::min(panels, first + length);
    for (int64_t token = 0; token < out.shape[0]; ++token) {
      float* row = out.floats() + token * out.width();
      std::fill(row + first * kPanelRows, row + std::min(out.width(), end * kPanelRows), 0.f);
    }
    for (const Choices::Block& block : choices.blocks) {
      for (int64_t panel = first; panel < end; ++panel) {
        const float* sums = product.multiply(0, block.task(panel, worker));
        auto added = [&](Result result) {
          return fma(load<Floats>(sums + result.sum), splat(weights[choices.sorted[result.token]]),
                     load_some(out.floats() + result.at, result.lanes));
        };
        finish(block.task(panel, worker), out, added,
               [&](int64_t place) { return choices.sorted[place] / slots; });
      }
    }
  });
}

}  // namespace ferrule

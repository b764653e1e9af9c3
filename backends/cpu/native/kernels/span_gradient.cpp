// The gradient of attention among the tokens of one batch. A block of one head's queries is scored
// against all the keys that any of them sees, so a softmax is taken whole, and nothing need be
// saved from the forward pass.
#include <cmath>
#include <vector>

#include "dense.h"
#include "kernel.h"

namespace ferrule {
namespace {

class Spans {
 public:
  static constexpr int64_t kBlock = 48;  // Queries.

  // `in` has the inputs of span_attention.
  Spans(const Call& call, std::span<const Operand> in)
      : workers_(call.workers),
        q_(in[0]),
        k_(in[1]),
        v_(in[2]),
        firsts_(in[4].ints()),
        ends_(in[5].ints()),
        sinks_(in.size() > 6 ? in[6].floats() : nullptr),
        scale_(call.attrs[0]),
        tokens_(q_.shape[0]),
        heads_(q_.shape[1]),
        group_(heads_ / k_.shape[1]) {
    carve({workers_.scratch(carve({}))});
    parallel(workers_, 2 * staged_.size(), [&](int64_t task, int) {
      const Operand& x = task % 2 ? v_ : k_;
      const Staged& staged = task % 2 ? staged_[task / 2].values : staged_[task / 2].keys;
      Strided head = head_of(x, task / 2).read();
      staged.upright.fill(head, tokens_, x.width());
      staged.flipped.fill(head.flipped(), x.width(), tokens_);
    });
  }

  // Each query head sums its own part of dk and dv, and a second pass adds up each group's.
  void backward(const Operand& dy, std::span<const Operand> out) const {
    int64_t width = k_.width() + v_.width();
    parallel(workers_, heads_, [&](int64_t head, int worker) {
      Dense parts{parts_ + head * tokens_ * width, width};
      std::fill_n(parts.data, tokens_ * width, 0.f);
      for (int64_t token = 0; token < tokens_; token += kBlock) {
        Block block = weigh(head, token, own_[worker].weights);
        propagate(block, head_of(dy, head).from(token).read(), head_of(out[0], head).from(token),
                  parts.from(block.first), own_[worker]);
      }
    });
    parallel_rows(workers_, k_.rows(), group_ * width, [&](int64_t row, int) {
      auto [token, head] = std::div(row, k_.shape[1]);
      float* sum = parts_ + (head * group_ * tokens_ + token) * width;
      for (int64_t member = 1; member < group_; ++member)
        for (int64_t i = 0; i < width; ++i) sum[i] += sum[member * tokens_ * width + i];
      std::copy_n(sum, k_.width(), out[1].floats() + row * k_.width());
      std::copy_n(sum + k_.width(), v_.width(), out[2].floats() + row * v_.width());
    });
  }

 private:
  struct Staged {
    Banded upright, flipped;
  };
  struct Head {
    Staged keys, values;
  };
  struct Own {
    Dense weights, slopes;
    Banded queries;
  };
  struct Block {
    int64_t head, token, tokens;
    int64_t first, keys;  // The keys that are scored. The first starts a band.
  };

  static Dense head_of(const Operand& x, int64_t head) {
    return {x.floats() + head * x.width(), x.span(1, 3)};
  }
  const Staged& keys(const Block& block) const { return staged_[block.head / group_].keys; }
  const Staged& values(const Block& block) const { return staged_[block.head / group_].values; }

  int64_t carve(Carver carver) {
    auto stage = [&](int64_t width) {
      return Staged{{carver.take(Banded::floats(tokens_, width)), tokens_},
                    {carver.take(Banded::floats(width, tokens_)), width}};
    };
    staged_.resize(k_.shape[1]);
    for (Head& head : staged_) head = {stage(k_.width()), stage(v_.width())};
    int64_t stride = round_up(tokens_, 64) + 16;  // Or the rows would share a set of the cache.
    own_.resize(workers_.count());
    for (Own& own : own_) {
      own = {{carver.take(kBlock * stride), stride},
             {carver.take(kBlock * stride), stride},
             {carver.take(Banded::floats(kBlock, std::max(k_.width(), v_.width()))), kBlock}};
    }
    parts_ = carver.take(heads_ * tokens_ * (k_.width() + v_.width()));
    return carver.bytes;
  }

  std::pair<int64_t, int64_t> span_of(int64_t token) const {
    return {std::max(firsts_[token], 0), std::min<int64_t>(ends_[token], tokens_)};
  }

  // Fills weights[query][key], with zeros for the keys that a query does not see.
  Block weigh(int64_t head, int64_t token, Dense weights) const {
    int64_t count = std::min(kBlock, tokens_ - token), low = tokens_, high = 0;
    for (int64_t i = 0; i < count; ++i)
      if (auto [first, end] = span_of(token + i); first < end)
        low = std::min(low, first), high = std::max(high, end);
    low = std::min(low, high) / kBand * kBand;
    Block block{head, token, count, low, high - low};
    int64_t padded = round_up(block.keys, kBand);
    multiply_dense(head_of(q_, head).from(token).read(), keys(block).flipped.from(0, low), weights,
                   count, padded, k_.width());
    for (int64_t i = 0; i < count; ++i) {
      auto [first, end] = span_of(token + i);
      if (first >= end) first = end = low;
      soften(weights.at(i), first - low, end - low, padded, sinks_ ? sinks_[head] : -INFINITY);
    }
    return block;
  }

  void soften(float* row, int64_t first, int64_t end, int64_t length, float sink) const {
    if (first == end) return void(std::fill_n(row, length, 0.f));
    for (int64_t i = first; i < end; ++i) row[i] *= scale_;
    std::fill(row, row + first, -INFINITY);
    std::fill(row + end, row + length, -INFINITY);
    Floats peaks = splat(sink), totals{};
    for (int64_t i = 0; i < length; i += kLanes) peaks = max(peaks, load<Floats>(row + i));
    float peak = reduce(peaks, kLarger);
    for (int64_t i = 0; i < length; i += kLanes) {
      Floats weights = exp(load<Floats>(row + i) - peak);
      store(row + i, weights);
      totals += weights;
    }
    float inverse = 1 / (reduce(totals, kPlus) + std::exp(sink - peak));
    for (int64_t i = 0; i < length; ++i) row[i] *= inverse;
  }

  void propagate(const Block& block, Strided dy, Dense dq, Dense parts, const Own& own) const {
    int64_t padded = round_up(block.keys, kBand);
    multiply_dense(dy, values(block).flipped.from(0, block.first), own.slopes, block.tokens, padded,
                   v_.width());
    for (int64_t query = 0; query < block.tokens; ++query) {
      float *weights = own.weights.at(query), *slopes = own.slopes.at(query);
      Floats sums{};
      for (int64_t i = 0; i < padded; i += kLanes)
        sums = fma(load<Floats>(weights + i), load<Floats>(slopes + i), sums);
      float mean = reduce(sums, kPlus);
      for (int64_t i = 0; i < padded; ++i) slopes[i] = (slopes[i] - mean) * weights[i] * scale_;
    }
    multiply_dense(own.slopes.read(), keys(block).upright.from(block.first, 0), dq, block.tokens,
                   k_.width(), block.keys);
    auto add_to_keys = [&](Dense factors, Strided rows, int64_t column, int64_t width) {
      own.queries.fill(rows, block.tokens, width);
      multiply_dense(factors.read().flipped(), own.queries, parts.from(0, column), block.keys,
                     width, block.tokens, true);
    };
    add_to_keys(own.slopes, head_of(q_, block.head).from(block.token).read(), 0, k_.width());
    add_to_keys(own.weights, dy, k_.width(), v_.width());
  }

  Workers& workers_;
  const Operand &q_, &k_, &v_;
  const int32_t *firsts_, *ends_;
  const float* sinks_;
  const float scale_;
  const int64_t tokens_, heads_, group_;
  std::vector<Head> staged_;
  std::vector<Own> own_;
  float* parts_;
};

}  // namespace

KERNEL(span_attention_gradient) { Spans(call, call.in.subspan(1)).backward(call.in[0], call.out); }

}  // namespace ferrule

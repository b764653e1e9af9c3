// The three passes of delta_rule_gradient, which the op describes. A task is one head, and its
// state is [key width][value width, in whole vectors].
#include "dense.h"
#include "kernel.h"

namespace ferrule {
namespace {

class DeltaGradient {
 public:
  static int64_t floats(const Call& call) {
    return (call.in[3].width() + call.in[3].shape[0] + 2) * round_up(call.in[5].width(), kLanes);
  }

  DeltaGradient(const Call& call, int64_t head, float* scratch)
      : call_(call),
        head_(head),
        tokens_(call.in[3].shape[0]),
        rows_(call.in[3].width()),
        width_(call.in[5].width()),
        stride_(round_up(width_, kLanes)),
        state_{scratch, stride_},
        misses_(state_.from(rows_)),
        spare_(misses_.from(tokens_)) {}

  void find_misses() const {
    for (int64_t t = 0; t < tokens_; ++t) {
      const float* k = in(kK, t);
      float *missed = misses_.at(t), *held = spare_.at(0);
      decay(t);
      project(k, held);
      pad(in(kV, t), missed);
      for (int64_t j = 0; j < stride_; ++j) missed[j] -= held[j];
      add_outer(k, *in(kStrength, t), missed);
    }
  }

  void go_back() const {
    std::fill_n(state_.data, rows_ * stride_, 0.f);
    for (int64_t t = tokens_ - 1; t >= 0; --t) {
      float strength = *in(kStrength, t), *dy = spare_.at(0), *du = spare_.at(1);
      pad(in(kDy, t), dy);
      add_outer(in(kQ, t), 1, dy);
      project(in(kK, t), du);
      for (int64_t j = 0; j < width_; ++j) out(kDv, t)[j] = strength * du[j];
      *out(kDstrength, t) = dot(du, misses_.at(t));
      for (int64_t i = 0; i < rows_; ++i)
        out(kDk, t)[i] = strength * dot(state_.at(i), misses_.at(t));
      add_outer(in(kK, t), -strength, du);
      decay(t);
    }
  }

  void go_forward() const {
    double carried = 0;
    for (int64_t t = 0; t < tokens_; ++t) {
      float *dy = spare_.at(0), *dv = spare_.at(1), *dq = out(kDq, t);
      pad(in(kDy, t), dy);
      pad(out(kDv, t), dv);
      decay(t);
      for (int64_t i = 0; i < rows_; ++i) out(kDk, t)[i] -= dot(state_.at(i), dv);
      add_outer(in(kK, t), *in(kStrength, t), misses_.at(t));
      for (int64_t i = 0; i < rows_; ++i) dq[i] = dot(state_.at(i), dy);
      if (starts(t)) carried = 0;
      *out(kDlog, t) = carried;
      for (int64_t j = 0; j < width_; ++j) carried += dv[j] * in(kV, t)[j];
      for (int64_t i = 0; i < rows_; ++i) carried -= dq[i] * in(kQ, t)[i];
    }
  }

 private:
  enum Input { kDy, kRows, kPositions, kQ, kK, kV, kDecay, kStrength };
  enum Output { kDq, kDk, kDv, kDlog, kDstrength };

  float* row_of(const Operand& x, int64_t t) const {
    return x.floats() + (t * x.shape[1] + head_) * x.span(2, x.rank);
  }
  const float* in(Input which, int64_t t) const { return row_of(call_.in[which], t); }
  float* out(Output which, int64_t t) const { return row_of(call_.out[which], t); }
  bool starts(int64_t t) const { return t == 0 || call_.in[kPositions].ints()[t] == 0; }

  void pad(const float* row, float* to) const {
    std::fill(std::copy_n(row, width_, to), to + stride_, 0.f);
  }

  float dot(const float* a, const float* b) const {
    Floats sums{};
    for (int64_t j = 0; j < stride_; j += kLanes)
      sums = fma(load<Floats>(a + j), load<Floats>(b + j), sums);
    return reduce(sums, kPlus);
  }

  void decay(int64_t t) const {
    if (starts(t)) return void(std::fill_n(state_.data, rows_ * stride_, 0.f));
    float factor = *in(kDecay, t);
    for (float& value : std::span(state_.data, rows_ * stride_)) value *= factor;
  }

  static INLINE void add_row(const float* row, float factor, int64_t count, float* to) {
    for (int64_t j = 0; j < count; j += kLanes)
      store(to + j, fma(load<Floats>(row + j), splat(factor), load<Floats>(to + j)));
  }

  void project(const float* key, float* to) const {
    std::fill_n(to, stride_, 0.f);
    for (int64_t i = 0; i < rows_; ++i) add_row(state_.at(i), key[i], stride_, to);
  }

  void add_outer(const float* key, float factor, const float* row) const {
    for (int64_t i = 0; i < rows_; ++i) add_row(row, key[i] * factor, stride_, state_.at(i));
  }

  const Call& call_;
  const int64_t head_, tokens_, rows_, width_, stride_;
  const Dense state_, misses_, spare_;
};

}  // namespace

KERNEL(delta_rule_gradient) {
  int64_t floats = round_up(DeltaGradient::floats(call), 16);
  auto* scratch = reinterpret_cast<float*>(call.workers.scratch(4 * floats * call.workers.count()));
  parallel(call.workers, call.in[3].shape[1], [&](int64_t head, int worker) {
    DeltaGradient gradient(call, head, scratch + worker * floats);
    gradient.find_misses();
    gradient.go_back();
    gradient.go_forward();
  });
}

}  // namespace ferrule

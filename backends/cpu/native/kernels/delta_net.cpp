// The gated delta rule, a chunk of tokens at a time. A chunk of one is the recurrent form.
//
// With S the state before the chunk, g[t] the decay since then, and D[t][s] that from token s to t:
//
//   d[t] = beta[t] * (v[t] - g[t] * k[t] S - sum over s < t of D[t][s] * (k[t].k[s]) * d[s])
//   y[t] = g[t] * q[t] S + sum over s <= t of D[t][s] * (q[t].k[s]) * d[s]
//   S    = g[last] * S + sum over s of D[last][s] * outer(k[s], d[s])
//
// So the state is read twice and written once for a whole chunk. Decays are only multiplied, never
// divided, so one that underflows does no harm.
#include <cmath>

#include "recurrence.h"

namespace ferrule {
namespace {

constexpr int kChunkTokens = 4;
constexpr int kStateSums = kLanes == 16 ? 16 : 8;  // Vectors that stay in registers.

INLINE float dot(const float* a, const float* b, int64_t width) {
  Floats sums{};
  each_vector(width, [&](int64_t i, int64_t lanes) {
    sums = fma(load_some(a + i, lanes), load_some(b + i, lanes), sums);
  });
  return reduce(sums, kPlus);
}

// A decay this strong leaves nothing that a sum would keep, and only makes slow subnormals.
INLINE float faded(float decay) { return decay < 1e-20f ? 0 : decay; }

// One head of some tokens. q and k are read as they lie, and their norms applied to the results.
template <int Tokens>
class Chunk {
 public:
  Chunk(const Call& call, int64_t first, int64_t head)
      : rows_(call.in[5].width()), columns_(call.in[7].width()) {
    float eps = call.attrs[0], rate = call.in[10].floats()[head], bias = call.in[11].floats()[head];
    for (int t = 0; t < Tokens; ++t) {
      int64_t at = (first + t) * call.in[5].shape[1] + head;
      q_[t] = call.in[5].floats() + at * rows_;
      k_[t] = call.in[6].floats() + at * rows_;
      v_[t] = call.in[7].floats() + at * columns_;
      y_[t] = call.out[1].floats() + at * columns_;
      q_factor_[t] = 1 / std::sqrt((dot(q_[t], q_[t], rows_) + eps) * rows_);
      k_factor_[t] = 1 / std::sqrt(dot(k_[t], k_[t], rows_) + eps);
      strength_[t] = k_factor_[t] / (1 + std::exp(-call.in[9].floats()[at]));
      float step = call.in[8].floats()[at] + bias;
      float decay = std::exp(rate * (std::max(step, 0.f) + std::log1p(std::exp(-std::abs(step)))));
      kept_[t] = faded(t ? kept_[t - 1] * decay : decay);
      for (int s = 0; s <= t; ++s) {
        since_[s] = s < t ? faded(since_[s] * decay) : 1;
        query_keys_[t][s] = since_[s] * dot(q_[t], k_[s], rows_);
        if (s < t) key_keys_[t][s] = since_[s] * dot(k_[t], k_[s], rows_);
      }
    }
  }

  // The two states may be the same.
  void advance(const float* from, float* to) const {
    constexpr int kVectors = kStateSums / 2 / Tokens;
    int64_t at = 0;
    for (; at + kVectors * kLanes <= columns_; at += kVectors * kLanes)
      advance<kVectors, true>(from, to, at);
    for (; at < columns_; at += kLanes) advance<1, false>(from, to, at);
  }

 private:
  // The state's columns do not depend on one another. This takes some, from `at` on.
  template <int Vectors, bool Whole>
  TILE void advance(const float* from, float* to, int64_t at) const {
    const int64_t lanes = Whole ? kLanes : columns_ - at, rows = rows_, columns = columns_;
    const auto q = q_, k = k_;
    Floats changes[Tokens][Vectors] = {}, answers[Tokens][Vectors] = {};
    for (int64_t row = 0; row < rows; ++row) {
      repeat<Vectors>([&](auto v) {
        Floats state = load_some(from + row * columns + at + v * kLanes, lanes);
        repeat<Tokens>([&](auto t) {
          changes[t][v] = fma(state, splat(k[t][row]), changes[t][v]);
          answers[t][v] = fma(state, splat(q[t][row]), answers[t][v]);
        });
      });
    }
    repeat<Vectors>([&](auto v) {
      repeat<Tokens>([&](auto t) {
        Floats known = changes[t][v] * kept_[t], answer = answers[t][v] * kept_[t];
        repeat<t>([&](auto s) { known = fma(changes[s][v], splat(key_keys_[t][s]), known); });
        Floats wanted = load_some(v_[t] + at + v * kLanes, lanes);
        changes[t][v] = (wanted - known * k_factor_[t]) * strength_[t];
        repeat<t + 1>(
            [&](auto s) { answer = fma(changes[s][v], splat(query_keys_[t][s]), answer); });
        store_some(y_[t] + at + v * kLanes, answer * q_factor_[t], lanes);
      });
      repeat<Tokens>([&](auto t) { changes[t][v] *= since_[t]; });
    });
    const Floats kept = splat(kept_[Tokens - 1]);
    for (int64_t row = 0; row < rows; ++row) {
      Floats keys[Tokens];
      repeat<Tokens>([&](auto t) { keys[t] = splat(k[t][row]); });
      repeat<Vectors>([&](auto v) {
        Floats state = load_some(from + row * columns + at + v * kLanes, lanes) * kept;
        repeat<Tokens>([&](auto t) { state = fma(changes[t][v], keys[t], state); });
        store_some(to + row * columns + at + v * kLanes, state, lanes);
      });
    }
  }

  int64_t rows_, columns_;
  std::array<const float*, Tokens> q_, k_, v_;
  float* y_[Tokens];
  float q_factor_[Tokens], k_factor_[Tokens], strength_[Tokens];
  float kept_[Tokens], since_[Tokens];  // g[t], and D[last][s].
  float key_keys_[Tokens][Tokens], query_keys_[Tokens][Tokens];
};

// A head's rows are too far apart for the hardware's prefetcher.
void prefetch_tokens(const Call& call, int64_t first, int64_t head) {
  for (const Operand* x : {&call.in[5], &call.in[6], &call.in[7], &call.out[1]}) {
    for (int64_t token = first; token < std::min(first + kChunkTokens, x->shape[0]); ++token) {
      const float* row = x->floats() + (token * x->shape[1] + head) * x->width();
      for (int64_t at = 0; at < x->width(); at += 16) prefetch<2>(row + at);
    }
  }
}

}  // namespace

// The last attribute asks for results that do not depend on where a batch cuts a sequence, which
// only the recurrent form gives.
KERNEL(delta_net) {
  const Operand& pool = call.in[0];
  int64_t size = pool.span(2, 4);
  bool chunked = !call.attrs[1];
  Recurrence(call).each(call.workers, pool.shape[1], [&](const Recurrence::Run& run, int64_t head) {
    float* to = run.target + head * size;
    if (!run.source) std::fill_n(to, size, 0.f);
    const float* from = run.source ? run.source + head * size : to;
    int64_t token = run.first;
    for (; chunked && token + kChunkTokens <= run.end; token += kChunkTokens, from = to) {
      prefetch_tokens(call, token + kChunkTokens, head);
      Chunk<kChunkTokens>(call, token, head).advance(from, to);
    }
    for (; token < run.end; ++token, from = to) Chunk<1>(call, token, head).advance(from, to);
  });
}

}  // namespace ferrule

// Chooses each token's experts.
#include "gates.h"
#include "kernel.h"
#include "ranking.h"

namespace ferrule {
namespace {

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

}  // namespace ferrule

// A work group for each token. One pass finds the peak and the sum together, so a row of logits,
// which is too long for any cache, is read twice and not three times.
#include "arithmetic.h"

KERNEL cross_entropy(In logits, In targets, Out slopes, Out losses, Shared board, uint width,
                     Size tokens) {
  if (group_id() >= tokens) return;
  uint start = group_id() * width, target = load(targets, group_id());
  float own = load_float(logits, start), total = 0.0f;
  for (uint i = thread_id(); i < width; i += THREADS) {
    float logit = load_float(logits, start + i), ratio = exp(-fabs(logit - own));
    total = logit > own ? mad(total, ratio, 1.0f) : total + ratio;
    own = fmax(own, logit);
  }
  float peak = as_float(reduce_team(board, MAXIMUM, THREADS, as_uint(own)));
  total = sum_team(board, THREADS, total * exp(own - peak));
  for (uint i = thread_id(); i < width; i += THREADS) {
    float share = exp(load_float(logits, start + i) - peak) / total;
    store_float(slopes, start + i, i == target ? share - 1.0f : share);
  }
  float wanted = target < width ? load_float(logits, start + target) : 0.0f;
  if (thread_id() == 0u) store_float(losses, group_id(), log(total) + (peak - wanted));
}

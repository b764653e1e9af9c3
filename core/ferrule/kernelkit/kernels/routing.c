// Chooses each token's experts, in one launch. A work group takes a token. Its experts pass through
// the board THREADS at a time, and each thread counts those that are ahead of its own.
#include "activations.h"
#include "ranking.h"

STRUCT(Router) {
  In logits;
  In bias;
  uint experts;
  uint biased;
  uint softmax;
  float peak;
  float total;
};

FUNCTION uint logit_of(Router router, uint expert) {
  return load(router.logits, group_id() * router.experts + expert);
}

FUNCTION float score_of(Router router, uint expert) {
  float logit = as_float(logit_of(router, expert));
  return router.softmax != 0u ? exp(logit - router.peak) / router.total : sigmoid(logit);
}

// Those past the last are ahead of none.
FUNCTION uint merit_of(Router router, uint expert) {
  if (expert >= router.experts) return LOWEST_INT;
  if (router.biased == 0u) return ordered(logit_of(router, expert));
  return ordered(as_uint(score_of(router, expert) + load_float(router.bias, expert)));
}

// In `places`, a thread keeps those of its own experts until the weights' sum is known.
KERNEL route(In logits, In bias, Out ids, Out weights, Out places, Shared board, uint experts,
             uint k, uint biased, uint softmax, uint normalized, float scale, Size tokens) {
  if (group_id() >= tokens) return;
  Router router;
  router.logits = logits;
  router.bias = bias;
  router.experts = experts;
  router.biased = biased;
  router.softmax = softmax;
  uint peak = MINUS_INFINITY;
  for (uint expert = thread_id(); expert < experts; expert += THREADS) {
    peak = combine(MAXIMUM, peak, logit_of(router, expert));
  }
  router.peak = as_float(reduce_team(board, MAXIMUM, THREADS, peak));
  float total = 0.0f, chosen = 0.0f;
  for (uint expert = thread_id(); expert < experts; expert += THREADS) {
    total += exp(as_float(logit_of(router, expert)) - router.peak);
  }
  router.total = sum_team(board, THREADS, total);

  for (uint first = 0u; first < experts; first += THREADS) {
    uint expert = first + thread_id(), merit = merit_of(router, expert), place = 0u;
    for (uint rivals = 0u; rivals < experts; rivals += THREADS) {
      post(board, thread_id(), merit_of(router, rivals + thread_id()));
      sync();
      for (uint i = 0u; i < THREADS && rivals + i < experts; ++i) {
        place += is_ahead(peek(board, i), rivals + i, merit, expert) ? 1u : 0u;
      }
      sync();
    }
    if (expert < experts) store(places, group_id() * experts + expert, place);
    if (place < k) chosen += score_of(router, expert);
  }
  chosen = sum_team(board, THREADS, chosen);
  float divisor = normalized == 0u ? 1.0f : chosen < 6.103515625e-5f ? 6.103515625e-5f : chosen;
  for (uint expert = thread_id(); expert < experts; expert += THREADS) {
    uint place = reload(places, group_id() * experts + expert);
    if (place >= k) continue;
    store(ids, group_id() * k + place, expert);
    store_float(weights, group_id() * k + place, score_of(router, expert) / divisor * scale);
  }
}

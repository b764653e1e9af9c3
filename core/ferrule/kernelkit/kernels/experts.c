// What goes before and after a product with experts.
#include "arithmetic.h"
#include "spans.h"

// Sorts the pairs by expert, and cuts each expert's into spans. A work group takes one expert, and
// counts for itself the pairs that come before. Expert e's spans start at that count / length + e,
// which leaves room for those of all the others, so no work group waits for another. `sources` gets
// the row of x for each sorted pair, where `share` pairs read one row.
KERNEL group_pairs(In ids, Out routes, Out sources, Shared board, Fault fault, uint experts,
                   uint share, uint length, Size tokens) {
  uint expert = group_id(), earlier = 0u, own = 0u;
  if (expert >= experts) return;
  for (uint pair = thread_id(); pair < tokens; pair += THREADS) {
    uint id = expert_of(ids, fault, experts, pair);
    earlier += id < expert ? 1u : 0u;
    own += id == expert ? 1u : 0u;
  }
  uint start = reduce_team(board, ADD + INTEGERS, THREADS, earlier), end = start, place = start;
  post(board, thread_id(), own);
  sync();
  for (uint i = 0u; i < THREADS; ++i) {
    place += i < thread_id() ? peek(board, i) : 0u;
    end += peek(board, i);
  }
  for (uint pair = thread_id(); pair < tokens; pair += THREADS) {
    if (expert_of(ids, fault, experts, pair) != expert) continue;
    store(routes, 4u * span_count(experts, tokens, length) + place, pair);
    store(sources, place, pair / share);
    ++place;
  }
  for (uint i = thread_id(); i <= end / length - start / length; i += THREADS) {
    uint at = 4u * (start / length + expert + i);
    store(routes, at, start + i * length);
    store(routes, at + 1u, end);
    store(routes, at + 2u, expert);
    store(routes, at + 3u, 0u);
  }
}

// From [tokens, slots, width] to [tokens, width], always in the order of the slots.
KERNEL sum_slots(In products, In weights, Out y, uint slots, uint width, Size count) {
  uint at = item_id(), first = at / width * slots;
  if (at >= count) return;
  float sum = 0.0f;
  for (uint pair = first; pair < first + slots; ++pair) {
    sum = mad(load_float(weights, pair), load_float(products, pair * width + at % width), sum);
  }
  store_float(y, at, sum);
}

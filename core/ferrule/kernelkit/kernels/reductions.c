// Kernels in which a team of threads, or a whole work group, shares each result.
#include "arithmetic.h"
#include "sinks.h"
#include "splits.h"

// From [outer, terms, inner] to [outer, 1, inner].
KERNEL reduce(In x, Out y, Shared board, uint op, uint team, uint inner, Size terms, Size count) {
  uint at = group_id() * (THREADS / team) + thread_id() / team, member = thread_id() % team;
  uint total = op == MAXIMUM ? MINUS_INFINITY : op == MAXIMUM + INTEGERS ? LOWEST_INT : 0u;
  uint first = at / inner * terms * inner + at % inner;
  for (uint i = member; at < count && i < terms; i += team) {
    total = combine(op, total, load(x, first + i * inner));
  }
  total = reduce_team(board, op, team, total);
  if (at < count && member == 0u) store(y, at, total);
}

// Right for any shape and type, and slow: it decodes a weight for each use. `batch` rows of x share
// each matrix of w, or all of them do if it is 0.
KERNEL product(In x, Values w, Out y, Shared board, uint team, uint width, uint batch, Size rows,
               Size count) {
  uint at = group_id() * (THREADS / team) + thread_id() / team, member = thread_id() % team;
  float total = 0.0f;
  if (at < count) {
    uint token = at / rows, row = at % rows + (batch == 0u ? 0u : token / batch * rows);
    for (uint i = member; i < width; i += team) {
      total += load_float(x, token * width + i) * as_float(load_bits(w, row * width + i));
    }
  }
  total = sum_team(board, team, total);
  if (at < count && member == 0u) store_float(y, at, total);
}

KERNEL rms_norm(In x, In gain, Out y, Shared board, float eps, Size width, Size rows) {
  if (group_id() >= rows) return;
  uint first = group_id() * width;
  float factor = norm_factor(board, x, first, width, eps);
  for (uint i = thread_id(); i < width; i += THREADS) {
    store_float(y, first + i, load_float(x, first + i) * factor * load_float(gain, i));
  }
}

// Joins the parts of an attention that was split by keys: at most one part for each thread. A part
// has `width` unnormalized values, and in `tallies` its largest score and its sum of weights. One
// that saw no key has a sum of 0, and its values are never read. Only `leading` tokens have parts.
// With one split there is no work.
KERNEL join_splits(In parts, In tallies, In sinks, Out y, Shared board, uint sink_count, uint room,
                   uint most_splits, uint heads, uint width, Size leading, Size tokens) {
  uint taken = leading < tokens ? leading : tokens, splits = split_count(taken, room, most_splits);
  if (group_id() >= taken * heads || splits == 1u) return;
  uint split = thread_id(), first = group_id() * splits;
  float total = split < splits ? load_float(tallies, 2u * (first + split) + 1u) : 0.0f;
  bool used = as_uint(total) != 0u;
  uint own = used ? load(tallies, 2u * (first + split)) : MINUS_INFINITY;
  float peak = as_float(reduce_team(board, MAXIMUM, THREADS, own));
  float weight = used ? exp(as_float(own) - peak) : 0.0f;
  uint end = reduce_team(board, MAXIMUM + INTEGERS, THREADS, used ? split + 1u : 0u);
  total = with_sink(sinks, sink_count, group_id(), peak, sum_team(board, THREADS, total * weight));
  post(board, split, used ? as_uint(weight / total) : 0u);
  sync();
  for (uint column = thread_id(); column < width; column += THREADS) {
    float mixed = 0.0f;
    for (uint i = 0u; i < end; ++i) {
      uint share = peek(board, i);
      if (share != 0u) mixed += as_float(share) * load_float(parts, (first + i) * width + column);
    }
    store_float(y, group_id() * width + column, mixed);
  }
}

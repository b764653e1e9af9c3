// top_k, in three launches.
//
// A row is dealt out to `piles` piles of THREADS values, RUN neighbours at a time, which keeps the
// loads together and spreads a cluster of winners. The k best values are all in the k piles with
// the best tops, so only those piles are read again, sorted and merged.
#include "ranking.h"

#define RUN 8u

// Past the row's end there are NaNs, which their indices put last.
FUNCTION uint index_in_row(uint piles, uint pile, uint depth) {
  return (depth / RUN * piles + pile) * RUN + depth % RUN;
}

FUNCTION uint key_of(In x, uint width, uint row, uint index) {
  return index < width ? ordered(load(x, row * width + index)) : LOWEST_INT;
}

// The key and the index of each pile's best value. RUN threads share a pile.
KERNEL pile_tops(In x, Out tops, Shared board, uint width, uint piles, Size count) {
  uint at = item_id() / RUN, member = thread_id() % RUN, row = at / piles, pile = at % piles;
  uint best = LOWEST_INT, index = index_in_row(piles, pile, member);
  for (uint depth = member; at < count && depth < THREADS; depth += RUN) {
    uint next = index_in_row(piles, pile, depth), key = key_of(x, width, row, next);
    if (to_int(key) > to_int(best)) {
      best = key;
      index = next;
    }
  }
  uint top = reduce_team(board, MAXIMUM + INTEGERS, RUN, best);
  // Flipping the bits makes the earliest index the largest.
  index = ~reduce_team(board, MAXIMUM + INTEGERS, RUN, best == top ? ~index : LOWEST_INT);
  if (at < count && member == 0u) {
    store(tops, 2u * at, top);
    store(tops, 2u * at + 1u, index);
  }
}

// A work group for each pile. If its top is one of the `lists` best, it writes its `kept` best
// values, in order, as that list. With one pile, `tops` is not read.
KERNEL sort_piles(In x, In tops, Out keys, Out indices, Shared board, uint width, uint piles,
                  uint lists, uint kept, Size count) {
  uint at = group_id(), row = at / piles, pile = at % piles, list = 0u;
  if (at >= count) return;
  if (piles > 1u) {
    uint top = load(tops, 2u * at), top_index = load(tops, 2u * at + 1u);
    for (uint i = row * piles + thread_id(); i < (row + 1u) * piles; i += THREADS) {
      list += is_ahead(load(tops, 2u * i), load(tops, 2u * i + 1u), top, top_index) ? 1u : 0u;
    }
  }
  list = reduce_team(board, ADD + INTEGERS, THREADS, list);
  if (list >= lists) return;
  uint index = index_in_row(piles, pile, thread_id()), key = key_of(x, width, row, index);
  post(board, thread_id(), key);
  sync();
  uint place = 0u;
  for (uint i = 0u; i < THREADS; ++i) {
    place += is_ahead(peek(board, i), i, key, thread_id()) ? 1u : 0u;
  }
  if (place < kept) {
    store(keys, (row * lists + list) * kept + place, key);
    store(indices, (row * lists + list) * kept + place, index);
  }
}

// How many values of the sorted list at `first` are ahead of this one. Most lists have none or one,
// so the search doubles its reach from the front until it can halve what is left.
FUNCTION uint count_ahead(In keys, In indices, uint first, uint kept, uint key, uint index) {
  uint low = 0u, high = kept;
  while (low < high) {
    uint middle = (low + high) / 2u, probe = 2u * low < middle ? 2u * low : middle;
    if (is_ahead(load(keys, first + probe), load(indices, first + probe), key, index)) {
      low = probe + 1u;
    } else {
      high = probe;
    }
  }
  return low;
}

// A work group for each list. It places the list's values in turn, until one misses the k best:
// as a rule, the second.
KERNEL merge_piles(In keys, In indices, Out y, Shared board, uint k, uint lists, uint kept,
                   Size count) {
  if (group_id() >= count) return;
  uint row = group_id() / lists;
  for (uint at = group_id() * kept; at < (group_id() + 1u) * kept; ++at) {
    uint key = load(keys, at), index = load(indices, at), place = 0u;
    for (uint list = thread_id(); list < lists; list += THREADS) {
      place += count_ahead(keys, indices, (row * lists + list) * kept, kept, key, index);
    }
    place = reduce_team(board, ADD + INTEGERS, THREADS, place);
    if (place >= k) break;
    if (thread_id() == 0u) store(y, row * k + place, index);
  }
}

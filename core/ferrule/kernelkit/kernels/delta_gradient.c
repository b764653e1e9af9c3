// The gradient of the delta rule, in the op's own terms. No state is stored. The state S, going
// forward, and its gradient G, going backward, are each walked twice, in registers:
//  - by columns, which do not mix, for r and du;
//  - by rows, which do not mix once those are known, for dq and the two terms of dk.
// The two directions have one form, and run side by side. `lanes` threads share a column or a row,
// with OWN_CELLS cells each. A token costs one barrier, and the next one loads meanwhile.
#include "arithmetic.h"

#define OWN_CELLS 16u
#define SHARED_DEPTH 4u  // Two sums, and two tokens take turns.

STRUCT(Cells) { float each[OWN_CELLS]; };

// A thread's share of one head's `lines` columns or rows, in one direction.
STRUCT(Walk) {
  uint backward;
  uint head;
  uint line;
  uint lane;
  bool writes;
};

// Lines past the last repeat the first one. In a surplus work group, `backward` is more than 1.
FUNCTION Walk own_walk(uint heads, uint lines, uint lanes) {
  uint teams = THREADS / lanes, tiles = (lines + teams - 1u) / teams;
  uint line = group_id() % tiles * teams + thread_id() % teams;
  Walk walk;
  walk.backward = group_id() / tiles / heads;
  walk.head = group_id() / tiles % heads;
  walk.line = line < lines ? line : 0u;
  walk.lane = thread_id() / teams;
  walk.writes = line < lines && walk.lane == 0u;
  return walk;
}

// Which head of which token a step meets. Past the last step, it stays there.
FUNCTION uint met_at(Walk walk, uint step, uint heads, uint tokens) {
  uint taken = step < tokens ? step : tokens - 1u;
  return (walk.backward != 0u ? tokens - 1u - taken : taken) * heads + walk.head;
}

// The decay on the way to a token. It is 0 between two sequences.
FUNCTION float decay_to(Walk walk, In decay, In positions, uint at, uint heads, uint tokens) {
  uint later = at + walk.backward * heads;
  if (later >= tokens * heads) return 0.0f;
  return load(positions, later / heads) == 0u ? 0.0f : load_float(decay, later);
}

FUNCTION Cells load_cells(Walk walk, In x, uint at, uint width) {
  Cells cells;
  UNROLLED for (uint i = 0u; i < OWN_CELLS; ++i) {
    uint place = walk.lane * OWN_CELLS + i;
    float value = load_float(x, at * width + (place < width ? place : 0u));
    cells.each[i] = place < width ? value : 0.0f;
  }
  return cells;
}

// The sum of what the lanes of a line have posted from `place`.
FUNCTION float line_sum(Shared board, uint place, uint lanes) {
  float sum = 0.0f;
  for (uint i = thread_id() % (THREADS / lanes); i < THREADS; i += THREADS / lanes) {
    sum += as_float(peek(board, place + i));
  }
  return sum;
}

// `changes` is [tokens, heads, 2, value_width]: r, and then du.
KERNEL delta_by_columns(In dy, In positions, In q, In k, In v, In decay, In strength, Out changes,
                        Shared board, uint heads, uint key_width, uint value_width, uint lanes,
                        Size tokens) {
  Walk walk = own_walk(heads, value_width, lanes);
  if (walk.backward > 1u || tokens == 0u) return;
  bool backward = walk.backward != 0u;
  Cells state, keys, queries;
  UNROLLED for (uint i = 0u; i < OWN_CELLS; ++i) state.each[i] = keys.each[i] = 0.0f;
  queries = keys;
  float kept = 0.0f, share = 0.0f, given = 0.0f;
  // Each turn loads a token and works on the one before, so the first works on zeros.
  for (uint step = 0u, at = 0u; step <= tokens; ++step) {
    uint next = met_at(walk, step, heads, tokens), side = step % 2u * THREADS;
    uint place = next * value_width + walk.line;
    Cells next_keys = load_cells(walk, k, next, key_width), next_queries = queries;
    if (backward) next_queries = load_cells(walk, q, next, key_width);
    float next_kept = decay_to(walk, decay, positions, next, heads, tokens);
    float next_share = load_float(strength, next);
    float next_given = backward ? load_float(dy, place) : load_float(v, place), recalled = 0.0f;
    UNROLLED for (uint i = 0u; i < OWN_CELLS; ++i) {
      state.each[i] = mad(queries.each[i], given, state.each[i] * kept);
      recalled = mad(keys.each[i], state.each[i], recalled);
    }
    post(board, side + thread_id(), as_uint(recalled));
    sync();
    recalled = line_sum(board, side, lanes);
    float missed = (backward ? 0.0f : given) - recalled;
    UNROLLED for (uint i = 0u; i < OWN_CELLS; ++i) {
      state.each[i] = mad(keys.each[i], share * missed, state.each[i]);
    }
    if (walk.writes && step != 0u) {
      place = (2u * at + walk.backward) * value_width + walk.line;
      store_float(changes, place, backward ? recalled : missed);
    }
    at = next;
    keys = next_keys;
    queries = next_queries;
    kept = next_kept;
    share = next_share;
    given = next_given;
  }
}

// `terms` is [tokens, heads, 2, key_width]: P dv, and then G (strength * r). Each direction adds
// its own kind of change to its state, and multiplies the state by the other's.
KERNEL delta_by_rows(In dy, In positions, In q, In k, In changes, In decay, In strength, Out terms,
                     Out dq, Shared board, uint heads, uint key_width, uint value_width, uint lanes,
                     Size tokens) {
  Walk walk = own_walk(heads, key_width, lanes);
  if (walk.backward > 1u || tokens == 0u) return;
  bool backward = walk.backward != 0u;
  Cells state, slopes, added, met;
  UNROLLED for (uint i = 0u; i < OWN_CELLS; ++i) state.each[i] = 0.0f;
  slopes = added = met = state;
  float kept = 0.0f, share = 0.0f, query = 0.0f, key = 0.0f;
  for (uint step = 0u, at = 0u; step <= tokens; ++step) {
    uint next = met_at(walk, step, heads, tokens), side = step % 2u * 2u * THREADS;
    Cells next_slopes = load_cells(walk, dy, next, value_width);
    Cells next_added = load_cells(walk, changes, 2u * next + walk.backward, value_width);
    Cells next_met = load_cells(walk, changes, 2u * next + 1u - walk.backward, value_width);
    float next_kept = decay_to(walk, decay, positions, next, heads, tokens);
    float next_share = load_float(strength, next);
    float next_query = backward ? load_float(q, next * key_width + walk.line) : 0.0f;
    float next_key = load_float(k, next * key_width + walk.line);
    float term = 0.0f, answer = 0.0f, weight = (backward ? -key : key) * share;
    UNROLLED for (uint i = 0u; i < OWN_CELLS; ++i) {
      state.each[i] = mad(query, slopes.each[i], state.each[i] * kept);
      term = mad(state.each[i], met.each[i], term);
      state.each[i] = mad(weight, added.each[i], state.each[i]);
      answer = mad(state.each[i], slopes.each[i], answer);
    }
    post(board, side + thread_id(), as_uint(term));
    post(board, side + THREADS + thread_id(), as_uint(answer));
    sync();
    if (walk.writes && step != 0u) {
      uint place = (2u * at + walk.backward) * key_width + walk.line;
      store_float(terms, place, share * line_sum(board, side, lanes));
      answer = line_sum(board, side + THREADS, lanes);
      if (!backward) store_float(dq, at * key_width + walk.line, answer);
    }
    at = next;
    slopes = next_slopes;
    added = next_added;
    met = next_met;
    kept = next_kept;
    share = next_share;
    query = next_query;
    key = next_key;
  }
}

// `lanes` threads finish each of `count` heads of tokens. `steps` gets dv . v - dq . q.
KERNEL delta_finish(In q, In v, In strength, In changes, In terms, In dq, Out dk, Out dv,
                    Out dstrength, Out steps, Shared board, uint key_width, uint value_width,
                    uint lanes, Size count) {
  uint at = item_id() / lanes, lane = thread_id() % lanes;
  float along = 0.0f, step = 0.0f;
  for (uint i = lane; at < count && i < value_width; i += lanes) {
    float du = load_float(changes, (2u * at + 1u) * value_width + i);
    float slope = load_float(strength, at) * du;
    store_float(dv, at * value_width + i, slope);
    along = mad(du, load_float(changes, 2u * at * value_width + i), along);
    step = mad(slope, load_float(v, at * value_width + i), step);
  }
  for (uint i = lane; at < count && i < key_width; i += lanes) {
    uint place = at * key_width + i, first = place + at * key_width;
    store_float(dk, place, load_float(terms, first + key_width) - load_float(terms, first));
    step = mad(-load_float(dq, place), load_float(q, place), step);
  }
  along = sum_team(board, lanes, along);
  step = sum_team(board, lanes, step);
  if (at < count && lane == 0u) {
    store_float(dstrength, at, along);
    store_float(steps, at, step);
  }
}

// The thread of a sequence's first token adds up the steps of one head.
KERNEL delta_decays(In positions, In steps, Out dlog, uint heads, Size count) {
  uint at = item_id();
  if (at >= count || (at >= heads && load(positions, at / heads) != 0u)) return;
  float sum = 0.0f;
  do {
    store_float(dlog, at, sum);
    sum += load_float(steps, at);
    at += heads;
  } while (at < count && load(positions, at / heads) != 0u);
}

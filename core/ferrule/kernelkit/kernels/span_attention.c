// Attention among the tokens of a batch, and its gradient. No score leaves the registers: a work
// group owns TALL tokens of one query head and BROAD columns of their result, and meets the other
// tokens BROAD at a time, first for the scores and then to mix by them. A wider head takes more
// work groups, which each find the scores.
#include "blocks.h"

#define OF_QUERIES 0u
#define OF_KEYS 1u
#define OF_VALUES 2u
#define NO_SCORE -1.0e30f  // From minus infinity, a difference of two peaks would be a NaN.

// A span's first token or its end, which may lie on either side of those that there are.
FUNCTION uint edge_of(In edges, uint token, uint tokens) {
  uint edge = token < tokens ? load(edges, token) : 0u;
  return to_int(edge) < 0 ? 0u : edge < tokens ? edge : tokens;
}

// For each BROAD queries, the first key that any of them sees and the end of the last.
KERNEL span_reaches(In firsts, In ends, Out reaches, Size tokens) {
  uint start = item_id() * BROAD, least = tokens, most = 0u;
  if (start >= tokens) return;
  for (uint token = start; token < start + BROAD; ++token) {
    uint first = edge_of(firsts, token, tokens), end = edge_of(ends, token, tokens);
    if (first < end && first < least) least = first;
    if (first < end && end > most) most = end;
  }
  store(reaches, 2u * item_id(), least);
  store(reaches, 2u * item_id() + 1u, most);
}

// The first BROAD tokens from `other` on that the owned ones may see, or be seen by if `keys`.
FUNCTION uint next_met(In reaches, bool keys, uint own, uint other, uint tokens) {
  for (; other < tokens; other += BROAD) {
    uint at = (keys ? other : own) / BROAD * 2u, key = keys ? own : other;
    if (load(reaches, at) < key + BROAD && key < load(reaches, at + 1u)) break;
  }
  return other;
}

// What a query head meets of x[tokens, heads / sharers, width].
FUNCTION Matrix head_of(In x, uint head, uint heads, uint sharers, uint width, uint tokens) {
  return make_matrix(x, head / sharers * width, heads / sharers * width, tokens, width);
}

// The dot products of the rows of `a` from `own` with those of `b` from `other`.
FUNCTION Block dots(Shared board, Matrix a, uint own, Matrix b, uint other) {
  Block sums = blank_block();
  for (uint term = 0u; term < a.columns; term += STEP) {
    stage_columns(board, 0u, TALL, a, own, term);
    stage_columns(board, TALL, BROAD, b, other, term);
    sums = add_step(board, sums, a.rows - own);
  }
  return sums;
}

// Adds `weights` times the rows of `m` from `other`.
FUNCTION Block add_mixed(Shared board, Block sums, Block weights, Matrix m, uint own, uint other,
                         uint column) {
  for (uint term = 0u; term < BROAD && other + term < m.rows; term += STEP) {
    UNROLLED for (uint j = 0u; j < OWN_COLUMNS; ++j) {
      uint line = own_column(j) - term;
      if (line >= STEP) continue;
      UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
        post(board, left_at(line, own_row(i)), as_uint(weights.cells[i * OWN_COLUMNS + j]));
      }
    }
    stage_rows(board, TALL, BROAD, m, other + term, column);
    sums = add_step(board, sums, m.rows - own);
  }
  return sums;
}

// A figure for each of a thread's rows.
STRUCT(Figures) { float rows[OWN_ROWS]; };

// Joins those of a team. The whole work group must call it.
FUNCTION Figures of_team(Shared board, Figures own, bool largest) {
  UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
    post(board, i * THREADS + thread_id(), as_uint(own.rows[i]));
    own.rows[i] = largest ? NO_SCORE : 0.0f;
  }
  sync();
  for (uint member = 0u; member < ABREAST; ++member) {
    UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
      float each = as_float(peek(board, i * THREADS + thread_id() / ABREAST * ABREAST + member));
      own.rows[i] = largest ? fmax(own.rows[i], each) : own.rows[i] + each;
    }
  }
  sync();
  return own;
}

// `tallies` gets each query's largest score, and the reciprocal of its sum of weights. The last
// tokens come first, since under a causal mask they take longest.
KERNEL span_attention(In q, In k, In v, In firsts, In ends, In reaches, In sinks, Out y,
                      Out tallies, Shared board, uint sunk, uint heads, uint sharers,
                      uint key_width, uint value_width, float scale, Size tokens) {
  uint across = tiles_of(value_width, BROAD), down = tiles_of(tokens, TALL);
  if (group_id() >= down * heads * across) return;
  uint own = (down - 1u - group_id() / across / heads) * TALL;
  uint head = group_id() / across % heads, column = group_id() % across * BROAD;
  float sink = sunk != 0u ? fmax(load_float(sinks, head), 2.0f * NO_SCORE) : 2.0f * NO_SCORE;
  Figures peaks, totals;
  UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
    peaks.rows[i] = fmax(sink, NO_SCORE);
    totals.rows[i] = 0.0f;
  }
  Block sums = blank_block();
  for (uint other = next_met(reaches, false, own, 0u, tokens); other < tokens;
       other = next_met(reaches, false, own, other + BROAD, tokens)) {
    Block weights = dots(board, head_of(q, head, heads, 1u, key_width, tokens), own,
                         head_of(k, head, heads, sharers, key_width, tokens), other);
    Figures raised = peaks;
    UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
      uint first = edge_of(firsts, own + own_row(i), tokens);
      uint end = edge_of(ends, own + own_row(i), tokens);
      UNROLLED for (uint j = 0u; j < OWN_COLUMNS; ++j) {
        uint key = other + own_column(j), cell = i * OWN_COLUMNS + j;
        bool seen = first <= key && key < end;
        weights.cells[cell] = seen ? weights.cells[cell] * scale : 2.0f * NO_SCORE;
        raised.rows[i] = fmax(raised.rows[i], weights.cells[cell]);
      }
    }
    raised = of_team(board, raised, true);
    UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
      float decay = exp(peaks.rows[i] - raised.rows[i]);
      totals.rows[i] *= decay;
      UNROLLED for (uint j = 0u; j < OWN_COLUMNS; ++j) {
        uint cell = i * OWN_COLUMNS + j;
        weights.cells[cell] = exp(weights.cells[cell] - raised.rows[i]);
        totals.rows[i] += weights.cells[cell];
        sums.cells[cell] *= decay;
      }
    }
    peaks = raised;
    Matrix values = head_of(v, head, heads, sharers, value_width, tokens);
    sums = add_mixed(board, sums, weights, values, own, other, column);
  }
  totals = of_team(board, totals, false);
  UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
    float total = totals.rows[i] + exp(sink - peaks.rows[i]);
    float inverse = total == 0.0f ? 0.0f : 1.0f / total;
    UNROLLED for (uint j = 0u; j < OWN_COLUMNS; ++j) sums.cells[i * OWN_COLUMNS + j] *= inverse;
    uint token = own + own_row(i);
    if (token < tokens && column + own_column(0u) == 0u) {
      store_float(tallies, 2u * (token * heads + head), peaks.rows[i]);
      store_float(tallies, 2u * (token * heads + head) + 1u, inverse);
    }
  }
  store_block(y, sums, (own * heads + head) * value_width + column, heads * value_width,
              tokens - own, value_width - column);
}

// One of the three gradients, as y[tokens, heads, width]. For those of keys and values the owned
// tokens are keys, and each query head has a result of its own, so that nothing is added up
// across work groups. `own_*` and `other_*` are q and dy, or k and v. `means` has each query's
// product of dy with its result, and `mixed` is k, q or dy.
KERNEL span_gradient(In own_scored, In other_scored, In own_valued, In other_valued, In mixed,
                     In firsts, In ends, In reaches, In tallies, In means, Out y, Shared board,
                     uint wanted, uint heads, uint sharers, uint key_width, uint value_width,
                     float scale, Size tokens) {
  bool keys = wanted != OF_QUERIES;
  uint width = wanted == OF_VALUES ? value_width : key_width;
  uint across = tiles_of(width, BROAD), down = tiles_of(tokens, TALL);
  if (group_id() >= down * heads * across) return;
  uint tile = group_id() / across / heads, own = (keys ? tile : down - 1u - tile) * TALL;
  uint head = group_id() / across % heads, column = group_id() % across * BROAD;
  uint own_sharers = keys ? sharers : 1u, other_sharers = keys ? 1u : sharers;
  uint sloped_width = wanted == OF_VALUES ? 0u : value_width;
  Block sums = blank_block();
  for (uint other = next_met(reaches, keys, own, 0u, tokens); other < tokens;
       other = next_met(reaches, keys, own, other + BROAD, tokens)) {
    // The scores, and then the slopes of the weights: one copy of the loop compiles faster.
    Block weights = blank_block(), slopes = weights;
    for (uint turn = 0u; turn < 2u; ++turn) {
      Matrix a = head_of(own_scored, head, heads, own_sharers, key_width, tokens);
      Matrix b = head_of(other_scored, head, heads, other_sharers, key_width, tokens);
      if (turn != 0u) {
        a = head_of(own_valued, head, heads, own_sharers, sloped_width, tokens);
        b = head_of(other_valued, head, heads, other_sharers, sloped_width, tokens);
      }
      weights = slopes;
      slopes = dots(board, a, own, b, other);
    }
    // The figures of the tile's queries go through the board, as its rows or as its columns.
    for (uint i = thread_id(); i < (keys ? BROAD : TALL); i += THREADS) {
      uint query = (keys ? other : own) + i, at = (query < tokens ? query : 0u) * heads + head;
      uint first = edge_of(firsts, query, tokens), end = edge_of(ends, query, tokens);
      uint key = keys ? own : other;
      first = first < key ? 0u : first - key < BROAD ? first - key : BROAD;
      end = end < key ? 0u : end - key < BROAD ? end - key : BROAD;
      post(board, i, first | end << 16u);
      post(board, BROAD + i, load(tallies, 2u * at));
      post(board, 2u * BROAD + i, load(tallies, 2u * at + 1u));
      post(board, 3u * BROAD + i, load(means, at));
    }
    sync();
    UNROLLED for (uint i = 0u; i < CELLS; ++i) {
      uint row = own_row(i / OWN_COLUMNS), place = own_column(i % OWN_COLUMNS);
      uint query = keys ? place : row, key = keys ? row : place, edges = peek(board, query);
      float weight = exp(weights.cells[i] * scale - as_float(peek(board, BROAD + query)));
      weight *= as_float(peek(board, 2u * BROAD + query));
      float gap = slopes.cells[i] - as_float(peek(board, 3u * BROAD + query));
      weight = wanted == OF_VALUES ? weight : weight * gap * scale;
      weights.cells[i] = (edges & 0xffffu) <= key && key < edges >> 16u ? weight : 0.0f;
    }
    sync();
    Matrix rows = head_of(mixed, head, heads, other_sharers, width, tokens);
    sums = add_mixed(board, sums, weights, rows, own, other, column);
  }
  store_block(y, sums, (own * heads + head) * width + column, heads * width, tokens - own,
              width - column);
}

// The gated delta rule, in two launches. The first does, for all tokens at once, whatever does not
// need the state. The second walks each chain with the state in registers: its columns do not mix,
// so `lanes` threads share one, with STATE_ROWS rows each.
//
// Between them is a record for each head of each token: its decay, its strength, q.k and the slot
// that the state then goes to; and then k and q, normed and padded with zeros to the lanes' rows.
#include "activations.h"
#include "arithmetic.h"
#include "runs.h"

#define STATE_ROWS 16u
#define RECORD_HEAD 4u
#define SHARED_DEPTH 4u  // Two sums, and two tokens take turns.

FUNCTION uint record_words(uint lanes) { return RECORD_HEAD + 2u * lanes * STATE_ROWS; }

// Near 1 a GPU's `log` has an absolute error, which a head's rate would magnify.
FUNCTION float softplus(float x) {
  float e = exp(-fabs(x));
  float series = e * (1.0f - e * (0.5f - e * (0.33333333f - e * (0.25f - e * 0.2f))));
  return fmax(x, 0.0f) + (e < 0.04f ? series : log(1.0f + e));
}

// `lanes` threads make each of the `count` records.
KERNEL delta_records(In runs, In positions, In sources, In targets, In q, In k, In alpha, In beta,
                     In rate, In bias, Out records, Shared board, Fault fault, uint heads,
                     uint key_width, uint lanes, float eps, Size tokens, Size run_count, Size slots,
                     Size count) {
  uint at = item_id() / lanes, lane = thread_id() % lanes;
  float qq = 0.0f, kk = 0.0f, qk = 0.0f;
  for (uint i = lane; at < count && i < key_width; i += lanes) {
    float query = load_float(q, at * key_width + i), key = load_float(k, at * key_width + i);
    qq = mad(query, query, qq);
    kk = mad(key, key, kk);
    qk = mad(query, key, qk);
  }
  float q_factor = 1.0f / sqrt(sum_team(board, lanes, qq) + eps) / sqrt(to_float(key_width));
  float k_factor = 1.0f / sqrt(sum_team(board, lanes, kk) + eps);
  qk = sum_team(board, lanes, qk) * q_factor * k_factor;
  uint record = at * record_words(lanes), rows = lanes * STATE_ROWS;
  for (uint i = lane; at < count && i < rows; i += lanes) {
    float key = i < key_width ? load_float(k, at * key_width + i) * k_factor : 0.0f;
    float query = i < key_width ? load_float(q, at * key_width + i) * q_factor : 0.0f;
    store_float(records, record + RECORD_HEAD + i, key);
    store_float(records, record + RECORD_HEAD + rows + i, query);
  }
  if (at < count && lane == 0u) {
    Runs r;
    READ_RUNS(r);
    float interval = softplus(load_float(alpha, at) + load_float(bias, at % heads));
    store_float(records, record, exp(load_float(rate, at % heads) * interval));
    store_float(records, record + 1u, sigmoid(load_float(beta, at)));
    store_float(records, record + 2u, qk);
    store(records, record + 3u, slot_after(r, at / heads));
  }
}

// One thread's part of a token.
STRUCT(Turn) {
  uvec4 head;
  uvec4 keys[STATE_ROWS / 4u];
  uvec4 queries[STATE_ROWS / 4u];
  float value;
};

FUNCTION Turn fetch_turn(In records, In v, uint at, uint lanes, uint lane, uint value_at) {
  Turn turn;
  uint record = at * (record_words(lanes) / 4u), own = record + 1u + lane * (STATE_ROWS / 4u);
  turn.head = load4(records, record);
  UNROLLED for (uint i = 0u; i < STATE_ROWS / 4u; ++i) {
    turn.keys[i] = load4(records, own + i);
    turn.queries[i] = load4(records, own + lanes * (STATE_ROWS / 4u) + i);
  }
  turn.value = load_float(v, value_at);
  return turn;
}

// A work group takes some columns of one head, for the chain that starts with its run, if any does.
// Both k and q meet the old state, and q.k makes up for it, so a token costs one barrier. The next
// token loads meanwhile.
KERNEL delta_net(Out pool, In runs, In positions, In sources, In targets, In records, In v, Out y,
                 Shared board, Fault fault, uint heads, uint key_width, uint value_width,
                 uint lanes, Size tokens, Size run_count, Size slots) {
  Runs r;
  READ_RUNS(r);
  uint columns = THREADS / lanes, tiles = (value_width + columns - 1u) / columns;
  uint run = group_id() / tiles / heads, head = group_id() / tiles % heads;
  uint first = run_start(r, run);
  if (run >= run_count || first >= tokens || run_of(r, first) != run || goes_on(r, first)) return;
  uint end = run_start(r, run + 1u);
  while (goes_on(r, end)) ++end;

  // Columns past the end have no state, and repeat the first one's values.
  uint lane = thread_id() / columns, column = group_id() % tiles * columns + thread_id() % columns;
  uint own_rows = column < value_width ? key_width : 0u, row = lane * STATE_ROWS;
  column = column < value_width ? column : 0u;
  uint slot_words = heads * key_width * value_width, source = slot_before(r, first);
  uint own = (head * key_width + row) * value_width + column;
  float state[STATE_ROWS];
  UNROLLED for (uint i = 0u; i < STATE_ROWS; ++i) {
    bool stored = source != NO_SLOT && row + i < own_rows;
    state[i] = stored ? as_float(reload(pool, source * slot_words + own + i * value_width)) : 0.0f;
  }

  uint at = first * heads + head;
  Turn next = fetch_turn(records, v, at, lanes, lane, at * value_width + column);
  for (uint token = first; token < end; ++token, at += heads) {
    Turn turn = next;
    uint ahead = token + 1u < end ? at + heads : at, side = token % 2u * 2u * THREADS;
    next = fetch_turn(records, v, ahead, lanes, lane, ahead * value_width + column);
    float recalled = 0.0f, answer = 0.0f;
    UNROLLED for (uint i = 0u; i < STATE_ROWS; ++i) {
      state[i] *= as_float(turn.head.x);
      recalled = mad(as_float(pick(turn.keys[i / 4u], i % 4u)), state[i], recalled);
      answer = mad(as_float(pick(turn.queries[i / 4u], i % 4u)), state[i], answer);
    }
    post(board, side + thread_id(), as_uint(recalled));
    post(board, side + THREADS + thread_id(), as_uint(answer));
    sync();
    recalled = answer = 0.0f;
    for (uint i = thread_id() % columns; i < THREADS; i += columns) {
      recalled += as_float(peek(board, side + i));
      answer += as_float(peek(board, side + THREADS + i));
    }
    float change = as_float(turn.head.y) * (turn.value - recalled);
    UNROLLED for (uint i = 0u; i < STATE_ROWS; ++i) {
      state[i] = mad(as_float(pick(turn.keys[i / 4u], i % 4u)), change, state[i]);
    }
    if (lane == 0u && own_rows != 0u) {
      store_float(y, at * value_width + column, mad(as_float(turn.head.z), change, answer));
    }
    if (turn.head.w != NO_SLOT) {
      UNROLLED for (uint i = 0u; i < STATE_ROWS; ++i) {
        uint place = turn.head.w * slot_words + own + i * value_width;
        if (row + i < own_rows) store_float(pool, place, state[i]);
      }
    }
  }
}

// Flash attention for ROWS queries of one KV head: some heads of one token, or of several. Keys
// come in blocks of THREADS, and each block takes three turns. A thread scores one key against
// every query, so no score is summed across threads; a team for each query turns its scores into
// weights; and threads that each hold eight columns add up the values. Blocks are dealt to the
// splits by their position, so a lone token's sums never depend on the rest of its batch.
#include "paging.h"
#include "pieces.h"
#include "splits.h"
#include "teams.h"

#define ALL_TOKENS 0u
#define LONE_TOKENS 1u   // The rest get zeros.
#define OTHER_TOKENS 2u  // The lone ones are left as they are.

#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define KEY_PIECES ((KEY_WIDTH + 7u) / 8u)
#define VALUE_PIECES ((VALUE_WIDTH + 7u) / 8u)
#define WEIGHERS (THREADS / ROWS)

// For values, LANES threads span a row. Those teams share out the queries, and then the keys.
#define OWN_PIECES ((VALUE_PIECES + LANES - 1u) / LANES)
#define OWN_ROWS LARGER(ROWS < 4u ? ROWS : 4u, ROWS * LANES / THREADS)
#define KEY_TEAMS (THREADS / LANES * OWN_ROWS / ROWS)

STRUCT(Board) {
  float8 heads[ROWS][LARGER(KEY_PIECES, VALUE_PIECES)];  // The queries, and at last the results.
  float weights[ROWS][THREADS + 1u];
  float parts[THREADS];
  uint pool_rows[THREADS];
  float fades[ROWS];
  uint sequences[ROWS];
  uint starts[ROWS];
  uint ends[ROWS];
  uint places[ROWS];  // Each query's row in q and y.
};

#define NOWHERE 0xffffffffu

// The queries from `first` up to `next` see one unbroken span of keys between them.
STRUCT(Walk) {
  Sight span;
  uint first;
  uint next;
  uint block;
};

FUNCTION Sight sight_at(const __local Board* board, uint r) {
  Sight sight = {board->sequences[r], board->starts[r], board->ends[r]};
  return sight;
}

// On to this split's next block. Past the last, `first` is ROWS.
FUNCTION Walk advanced(Walk walk, const __local Board* board, uint split, uint splits) {
  walk.block += splits;
  while (walk.first < ROWS && walk.block * THREADS >= walk.span.end) {
    walk.span = blind();
    for (walk.first = walk.next; walk.next < ROWS; ++walk.next) {
      Sight sight = sight_at(board, walk.next);
      if (sight.end == 0u) continue;
      if (walk.span.end != 0u && !adjoins(walk.span, sight)) break;
      walk.span = walk.span.end == 0u ? sight : widened(walk.span, sight);
    }
    walk.block = first_block(walk.span.start / THREADS, split, splits);
  }
  return walk;
}

FUNCTION void score(__local Board* board, Walk walk, Paging paging, Values keys, uint kv_head) {
  uint key = walk.block * THREADS + thread_id();
  float scores[ROWS] = {0.0f};
  if (key >= walk.span.start && key < walk.span.end) {
    uint row = row_of_key(paging, walk.span.sequence, kv_head, key);
    board->pool_rows[thread_id()] = row;
#pragma unroll 2
    for (uint piece = 0u; piece < KEY_PIECES; ++piece) {
      float8 eight = load_eight(keys, row, 8u * piece, KEY_WIDTH, KEY_WIDTH % 8u != 0u);
#pragma unroll
      for (uint r = 0u; r < ROWS; ++r) {
        scores[r] = add_eight(scores[r], board->heads[r][piece], eight);
      }
    }
  }
#pragma unroll
  for (uint r = 0u; r < ROWS; ++r) {
    bool seen = r >= walk.first && r < walk.next && key >= board->starts[r] && key < board->ends[r];
    board->weights[r][thread_id()] = seen ? scores[r] : LOWEST;
  }
}

// A value with no weight is skipped: it may be another sequence's, and infinite.
FUNCTION void add_values(__private float8* mixed, const __local Board* board, Walk walk,
                         Values values) {
  uint team = thread_id() / LANES, first_row = team / KEY_TEAMS * OWN_ROWS;
  uint base = walk.block * THREADS, end = min(walk.span.end - base, THREADS);
#pragma unroll
  for (uint n = 0u; n < OWN_ROWS * OWN_PIECES; ++n) {
    mixed[n] *= board->fades[first_row + n / OWN_PIECES];
  }
#pragma unroll 1
  for (uint k = team % KEY_TEAMS; k < end; k += KEY_TEAMS) {
    if (base + k < walk.span.start) continue;
#pragma unroll
    for (uint p = 0u; p < OWN_PIECES; ++p) {
      uint column = 8u * min(p * LANES + thread_id() % LANES, VALUE_PIECES - 1u);
      float8 eight =
          load_eight(values, board->pool_rows[k], column, VALUE_WIDTH, VALUE_WIDTH % 8u != 0u);
#pragma unroll
      for (uint r = 0u; r < OWN_ROWS; ++r) {
        float weight = board->weights[first_row + r][k];
        uint n = r * OWN_PIECES + p;
        if (weight != 0.0f) mixed[n] = mad(eight, weight, mixed[n]);
      }
    }
  }
}

// With one split, `y` gets a query's result. With more it gets a part, for join_splits.
FUNCTION void write_out(Out y, Out tallies, In sinks, uint sink_count, const __local Board* board,
                        uint split, uint splits, float peak) {
  uint r = thread_id() / WEIGHERS, part = board->places[r] * splits + split;
  float total = 0.0f;
  for (uint i = 0u; i < WEIGHERS; i += joined_lanes(WEIGHERS))
    total += board->parts[r * WEIGHERS + i];
  if (splits > 1u && thread_id() % WEIGHERS == 0u) {
    store_float(tallies, 2u * part, peak);
    store_float(tallies, 2u * part + 1u, total);
  }
  float divisor =
      splits > 1u || total == 0.0f ? 1.0f : with_sink(sinks, sink_count, part, peak, total);
  for (uint column = thread_id() % WEIGHERS; column < VALUE_WIDTH; column += WEIGHERS) {
    float sum = ((const __local float*)board->heads[r])[column];
    store_float(y, part * VALUE_WIDTH + column, sum / divisor);
  }
}

// It takes only the `leading` tokens, in tiles of `tile_tokens` by `tile_heads`.
KERNEL attention(In q, In sequences, In positions, In ends, In page_table, Values keys,
                 Values values, In sinks, Out y, Out parts, Out tallies, Fault fault,
                 Constant KEY_WIDTH, Constant VALUE_WIDTH, Constant ROWS, Constant LANES,
                 uint PAGE_SIZE, uint tile_tokens, uint tile_heads, uint sink_count, uint kv_heads,
                 uint group, uint room, uint most_splits, uint which, uint table_width, uint window,
                 float scale, Size leading, Size tokens, Size sequence_count, Size pages) {
  __local Board board;
  Paging paging;
  READ_PAGING(paging);
  uint taken = min(leading, tokens), splits = split_count(taken, room, most_splits);
  uint bunches = (group + tile_heads - 1u) / tile_heads;
  uint job = group_id() / splits, split = group_id() % splits, kv_head = job / bunches % kv_heads;
  uint first_token = job / bunches / kv_heads * tile_tokens;
  if (first_token >= taken) return;

  if (thread_id() < ROWS) {
    uint r = thread_id(), token = first_token + r / tile_heads;
    uint head = job % bunches * tile_heads + r % tile_heads;
    bool live = r < tile_tokens * tile_heads && token < taken && head < group;
    bool wanted = live && (which == ALL_TOKENS || is_lone(paging, token) == (which == LONE_TOKENS));
    Sight sight = wanted ? sight_of(paging, token) : blind();
    board.sequences[r] = sight.sequence, board.starts[r] = sight.start, board.ends[r] = sight.end;
    bool written = which == LONE_TOKENS ? live : wanted;
    board.places[r] = written ? (token * kv_heads + kv_head) * group + head : NOWHERE;
  }
  sync();
#pragma unroll 1
  for (uint i = thread_id(); i < ROWS * KEY_PIECES; i += THREADS) {
    uint r = i / KEY_PIECES, piece = i % KEY_PIECES, place = board.places[r];
    float8 query =
        load_floats(q, place == NOWHERE ? 0u : place, 8u * piece, KEY_WIDTH, KEY_WIDTH % 8u != 0u);
    board.heads[r][piece] = query * scale;
  }
  sync();

  uint weighed = thread_id() / WEIGHERS, joined = joined_lanes(WEIGHERS);
  float8 mixed[OWN_ROWS * OWN_PIECES] = {0.0f};
  float peak = LOWEST, total = 0.0f;  // The total is of this thread's keys alone.
  Walk walk = {{0u, 0u, 0u}, 0u, 0u, 0u};
  for (walk = advanced(walk, &board, split, splits); walk.first < ROWS;
       walk = advanced(walk, &board, split, splits)) {
    score(&board, walk, paging, keys, kv_head);
    sync();
    __local float* own = &board.weights[weighed][thread_id() % WEIGHERS];
    float top = peak;
#pragma unroll 1
    for (uint k = 0u; k < THREADS; k += WEIGHERS) top = fmax(top, own[k]);
    board.parts[thread_id()] = join_max(top, joined);
    sync();
    for (uint i = 0u; i < WEIGHERS; i += joined)
      top = fmax(top, board.parts[weighed * WEIGHERS + i]);
    float fade = exp(peak - top);
    peak = top, total *= fade;
#pragma unroll 1
    for (uint k = 0u; k < THREADS; k += WEIGHERS) {
      own[k] = own[k] == LOWEST ? 0.0f : exp(own[k] - peak);
      total += own[k];
    }
    if (thread_id() % WEIGHERS == 0u) board.fades[weighed] = fade;
    sync();
    add_values(mixed, &board, walk, values);
    sync();
  }

  board.parts[thread_id()] = join_sum(total, joined);
#pragma unroll 1
  for (uint turn = 0u; turn < KEY_TEAMS; ++turn) {
    uint team = thread_id() / LANES;
#pragma unroll
    for (uint n = 0u; n < OWN_ROWS * OWN_PIECES; ++n) {
      uint r = team / KEY_TEAMS * OWN_ROWS + n / OWN_PIECES;
      uint piece = n % OWN_PIECES * LANES + thread_id() % LANES;
      if (team % KEY_TEAMS != turn || piece >= VALUE_PIECES) continue;
      board.heads[r][piece] = turn == 0u ? mixed[n] : board.heads[r][piece] + mixed[n];
    }
    sync();
  }
  if (board.places[weighed] != NOWHERE) {
    write_out(splits > 1u ? parts : y, tallies, sinks, sink_count, &board, split, splits, peak);
  }
}

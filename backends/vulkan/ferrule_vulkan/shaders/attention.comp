// Flash attention with all of its state in registers. A team takes one token, HEADS query heads of
// one KV head, and one split of the keys. Its lanes hold eight columns at a time, so a key or a
// value is one coalesced read that serves every head. Blocks of keys are dealt to the splits by
// their position, so a token's sums never depend on the rest of its batch.
#include "paging.h"
#include "pieces.glsl"
#include "splits.h"
#include "teams.glsl"

#define BLOCK 16u

const uint KEY_QUADS = 2u * ((KEY_WIDTH + 8u * LANES - 1u) / (8u * LANES));
const uint VALUE_QUADS = 2u * ((VALUE_WIDTH + 8u * LANES - 1u) / (8u * LANES));

Paging paging;
vec4 queries[HEADS][KEY_QUADS];
vec4 mixed[HEADS][VALUE_QUADS];
float peaks[HEADS], totals[HEADS];

// The column at which this lane's quad k starts.
uint column_of(uint k) { return (k / 2u * LANES + thread_id() % LANES) * 8u + k % 2u * 4u; }

// Both are loaded before either is used. Columns past the end repeat the first.
Group key_pieces[KEY_QUADS / 2u][4], value_pieces[VALUE_QUADS / 2u][4];

Group own_piece(Values pool, uint width, uint row, uint k) {
  return load_piece(pool, row, column_of(k) < width ? column_of(k) : 0u, width, width % 8u != 0u);
}

vec4 own_quad(Group piece, uint format, uint width, uint k) {
  return piece_quad(pooled(piece, format), format, width % 8u != 0u,
                    is_planar(format) ? quad_at(format, column_of(k)) : k % 2u);
}

void fetch(uvec4 rows) {
  [[unroll]] for (uint j = 0u; j < 4u; ++j) {
    [[unroll]] for (uint k = 0u; k < KEY_QUADS; k += 2u) {
      key_pieces[k / 2u][j] = own_piece(keys, KEY_WIDTH, rows[j], k);
    }
  }
  [[unroll]] for (uint j = 0u; j < 4u; ++j) {
    [[unroll]] for (uint k = 0u; k < VALUE_QUADS; k += 2u) {
      value_pieces[k / 2u][j] = own_piece(values, VALUE_WIDTH, rows[j], k);
    }
  }
}

// This lane's share of each head's scores for four keys.
void score(inout vec4 scores[HEADS]) {
  [[unroll]] for (uint j = 0u; j < 4u; ++j) {
    [[unroll]] for (uint k = 0u; k < KEY_QUADS; ++k) {
      vec4 quad = own_quad(key_pieces[k / 2u][j], keys.format, KEY_WIDTH, k);
      [[unroll]] for (uint h = 0u; h < HEADS; ++h) {
        scores[h][j] = add_dot(scores[h][j], queries[h][k], quad);
      }
    }
  }
}

// Turns scores into weights, and fades what came before if the peak has risen.
void weigh(inout vec4 scores[HEADS], bvec4 seen) {
  [[unroll]] for (uint h = 0u; h < HEADS; ++h) {
    vec4 s = scores[h];
    float peak = max(max(peaks[h], s.x), max(max(s.y, s.z), s.w)), fade = exp(peaks[h] - peak);
    s = mix(vec4(0.0), exp(s - peak), seen);
    scores[h] = s;
    peaks[h] = peak;
    totals[h] = totals[h] * fade + (s.x + s.y + s.z + s.w);
    [[unroll]] for (uint k = 0u; k < VALUE_QUADS; ++k)
      mixed[h][k] *= fade;
  }
}

void add_values(vec4 weights[HEADS]) {
  [[unroll]] for (uint j = 0u; j < 4u; ++j) {
    [[unroll]] for (uint k = 0u; k < VALUE_QUADS; ++k) {
      vec4 quad = own_quad(value_pieces[k / 2u][j], values.format, VALUE_WIDTH, k);
      [[unroll]] for (uint h = 0u; h < HEADS; ++h)
        mixed[h][k] += weights[h][j] * quad;
    }
  }
}

// Four keys from `first`. One that is not seen may hold anything, so a seen one stands in for it.
void take_keys(Sight sight, uint kv_head, uint first) {
  bool live = first < sight.end && first + 3u >= sight.start;
  uvec4 wanted = first + uvec4(0u, 1u, 2u, 3u), at = wanted, rows = uvec4(0u);
  vec4 scores[HEADS];
  [[unroll]] for (uint h = 0u; h < HEADS; ++h)
    scores[h] = vec4(0.0);
  if (live) {
    at = clamp(wanted, sight.start, sight.end - 1u);
    [[unroll]] for (uint j = 0u; j < 4u; ++j) {
      rows[j] = j > 0u && PAGE_SIZE % 4u == 0u ? rows.x
                                               : page_row(paging, sight.sequence, kv_head, at[j]);
    }
    fetch(rows + at % PAGE_SIZE);
    score(scores);
  }
  [[unroll]] for (uint h = 0u; h < HEADS; ++h)
    scores[h] = team_sum(scores[h]);
  if (live) {
    weigh(scores, equal(at, wanted));
    add_values(scores);
  }
}

// With one split, y gets the result. With more, join_splits makes it from `parts` and `tallies`.
void write_out(uint h, uint part, uint splits) {
  bool used = as_uint(totals[h]) != 0u;
  if (splits > 1u && thread_id() % LANES == 0u) {
    store_float(tallies, 2u * part, peaks[h]);
    store_float(tallies, 2u * part + 1u, totals[h]);
  }
  if (splits > 1u && !used) return;
  float factor =
      splits == 1u && used ? 1.0 / with_sink(sinks, sink_count, part, peaks[h], totals[h]) : 1.0;
  [[unroll]] for (uint k = 0u; k < VALUE_QUADS; ++k) {
    store_quad(splits == 1u ? y : parts, part, column_of(k) / 4u, VALUE_WIDTH,
               mixed[h][k] * factor);
  }
}

// It takes only the `leading` tokens. With `only_lone`, those that are not lone get zeros, and are
// left to the shader for prompts.
KERNEL attention(In q, In sequences, In positions, In ends, In page_table, Values keys,
                 Values values, In sinks, Out y, Out parts, Out tallies, Fault fault,
                 Constant KEY_WIDTH, Constant VALUE_WIDTH, Constant PAGE_SIZE, Constant HEADS,
                 Constant LANES, uint sink_count, uint kv_heads, uint group, uint room,
                 uint most_splits, uint only_lone, uint table_width, uint window, float scale,
                 Size leading, Size tokens, Size sequence_count, Size pages) {
  READ_PAGING(paging);
  uint taken = min(leading, tokens);
  if (taken == 0u) return;
  uint splits = split_count(taken, room, most_splits);
  uint item = item_id() / LANES, split = item % splits, token = item / splits % taken;
  uint bunches = (group + HEADS - 1u) / HEADS, bunch = item / splits / taken;
  if (group_id() * (THREADS / LANES) >= splits * taken * kv_heads * bunches) return;
  uint kv_head = bunch / bunches, first_head = bunch % bunches * HEADS;
  uint heads = kv_head < kv_heads ? min(group - first_head, HEADS) : 0u;
  uint row = (token * kv_heads + kv_head) * group + first_head;

  [[unroll]] for (uint h = 0u; h < HEADS; ++h) {
    peaks[h] = LOWEST;
    totals[h] = 0.0;
    [[unroll]] for (uint k = 0u; k < VALUE_QUADS; ++k)
      mixed[h][k] = vec4(0.0);
    [[unroll]] for (uint k = 0u; k < KEY_QUADS; ++k) {
      uint own = h < heads ? row + h : 0u;
      queries[h][k] =
          float_quad(q, own, column_of(k) / 4u, KEY_WIDTH, KEY_WIDTH % 4u != 0u) * scale;
    }
  }
  Sight sight =
      heads > 0u && (only_lone == 0u || is_lone(paging, token)) ? sight_of(paging, token) : blind();
  uint block = first_block(sight.start / BLOCK, split, splits);
  uint blocks = (sight.end + BLOCK - 1u) / BLOCK;
  uint turns = longest(block < blocks ? (blocks - block + splits - 1u) / splits : 0u);
  for (uint step = 0u; step < turns * (BLOCK / 4u); ++step) {
    uint first = (block + step / (BLOCK / 4u) * splits) * BLOCK + step % (BLOCK / 4u) * 4u;
    take_keys(sight, kv_head, first);
  }
  [[unroll]] for (uint h = 0u; h < HEADS; ++h) {
    if (h < heads) write_out(h, (row + h) * splits + split, splits);
  }
}

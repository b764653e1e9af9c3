// A few tokens times up to three matrices, at the speed of memory. A team takes ROWS rows, and its
// lanes read neighbouring pieces of each, one step ahead of their use. The tokens pass through
// shared memory a chunk at a time. A norm costs no pass of its own: its gain is applied on the way
// in, and its factor on the way out.
#include "endings.h"
#include "pieces.glsl"
#include "spans.h"
#include "teams.glsl"

const uint TEAMS = THREADS / LANES;

// One spare quad in nine keeps the lanes on different banks.
shared vec4 staged[TOKENS][CHUNK + CHUNK / 8u];
shared vec4 team_squares[TEAMS];

uint first_source, live_tokens;  // Of x.
uint base;                       // The expert's first row.
vec4 squares;                    // This thread's share, for each token.

void stage(uint first_quad) {
  barrier();
  [[unroll]] for (uint n = 0u; n < CHUNK / THREADS; ++n) {
    uint k = n * THREADS + thread_id();
    vec4 gain = NORMED != 0u ? float_quad(other, 0u, first_quad + k, width, RAGGED != 0u) : vec4(1);
    [[unroll]] for (uint t = 0u; t < TOKENS; ++t) {
      vec4 quad = float_quad(x, first_source + min(t, live_tokens - 1u), first_quad + k, width,
                             RAGGED != 0u);
      squares[t] += dot(quad, quad);
      staged[t][k + k / 8u] = quad * gain;
    }
  }
  barrier();
}

// Adds one piece of each row. Codes are summed as they are, and scaled once for each 16.
void accumulate(inout vec4 sums[TOKENS], Group pieces[4], uint format, uint first_quad) {
  [[unroll]] for (uint side = 0u; side < 2u; ++side) {
    uint quads = piece_quads(format) / 2u;
    vec4 dots[TOKENS];
    float totals[TOKENS];
    [[unroll]] for (uint t = 0u; t < TOKENS; ++t) {
      dots[t] = vec4(0.0);
      totals[t] = 0.0;
    }
    [[unroll]] for (uint i = 0u; i < quads; ++i) {
      uint k = side * quads + i;
      vec4 weights[4];
      [[unroll]] for (uint r = 0u; r < ROWS; ++r) {
        weights[r] = raw_quad(pieces[r], format, RAGGED != 0u, k);
      }
      [[unroll]] for (uint t = 0u; t < TOKENS; ++t) {
        vec4 quad = staged[t][first_quad + first_quad / 8u + k];
        totals[t] += quad.x + quad.y + quad.z + quad.w;
        [[unroll]] for (uint r = 0u; r < ROWS; ++r) {
          dots[t][r] = add_dot(dots[t][r], weights[r], quad);
        }
      }
    }
    [[unroll]] for (uint r = 0u; r < ROWS; ++r) {
      float scale = is_planar(format) ? group_scale(pieces[r], format, side) : 1.0;
      float minimum = group_minimum(pieces[r], format, side);
      [[unroll]] for (uint t = 0u; t < TOKENS; ++t) {
        sums[t][r] += dots[t][r] * scale;
        if (has_minimum(format)) sums[t][r] += totals[t] * minimum;
      }
    }
  }
}

// Rows and pieces past the end repeat the last, so that no load is conditional.
void load_step(out Group pieces[4], Values w, uint rows, uint row, uint piece) {
  [[unroll]] for (uint r = 0u; r < ROWS; ++r) {
    uint column = piece * 4u * piece_quads(w.format);
    pieces[r] = load_piece(w, base + min(row + r, rows - 1u), column, width, RAGGED != 0u);
  }
}

// Gives each lane the team's ROWS sums, for each token.
void multiply(out vec4 sums[TOKENS], Values w, uint rows, uint row) {
  uint lane = thread_id() % LANES, quads = piece_quads(w.format);
  uint count = (width + 4u * quads - 1u) / (4u * quads);
  [[unroll]] for (uint t = 0u; t < TOKENS; ++t)
    sums[t] = vec4(0.0);
  squares = vec4(0.0);
  prepare_levels(w.format);
  Group next[4];
  load_step(next, w, rows, row, min(lane, count - 1u));
  for (uint first = 0u; first < count; first += LANES) {
    Group pieces[4] = next;
    uint piece = first + lane;
    if (first + LANES < count) load_step(next, w, rows, row, min(piece + LANES, count - 1u));
    [[unroll]] for (uint r = 0u; r < ROWS; ++r)
      pieces[r] = unpacked(w, pieces[r]);
    if (first * quads % CHUNK == 0u) stage(first * quads);
    if (piece < count) accumulate(sums, pieces, w.format, piece * quads % CHUNK);
  }
  [[unroll]] for (uint t = 0u; t < TOKENS; ++t)
    sums[t] = team_sum(sums[t]);
}

vec4 norm_factors() {
  if (NORMED == 0u) return vec4(1.0);
  vec4 own = team_sum(squares);
  if (thread_id() % LANES == 0u) team_squares[thread_id() / LANES] = own;
  barrier();
  vec4 total = vec4(0.0);
  for (uint team = 0u; team < TEAMS; ++team) total += team_squares[team];
  return inversesqrt(total / float(width) + eps);
}

uint tiles_of(uint rows) { return (rows + TEAMS * ROWS - 1u) / (TEAMS * ROWS); }

// `other` is the norm's gain or the residual. With a gate, w0 is the up matrix and w1 the gate.
// TOKENS and ROWS are at most 4. Work groups that read the same rows are neighbours.
// With `experts`, TOKENS is 1, and `share` tokens read each row of x.
KERNEL matvec(In x, In other, In ids, Values w0, Values w1, Values w2, Out y0, Out y1, Out y2,
              Fault fault, Constant MATRICES, Constant NORMED, Constant ENDING, Constant RAGGED,
              Constant TOKENS, Constant ROWS, Constant LANES, Constant CHUNK, uint experts,
              uint share, uint rows0, uint rows1, uint rows2, uint width, float eps, Size tokens) {
  uint batches = (tokens + TOKENS - 1u) / TOKENS;
  if (batches == 0u) return;
  uint first_token = group_id() % batches * TOKENS;
  first_source = TOKENS == 1u ? first_token / share : first_token;
  base = TOKENS == 1u ? expert_of(ids, fault, experts, first_token) * rows0 : 0u;
  live_tokens = min(tokens - first_token, TOKENS);
  uint tile = group_id() / batches, second = tiles_of(rows0), third = second + tiles_of(rows1);
  uint slot = MATRICES > 2u && tile >= third ? 2u : MATRICES > 1u && tile >= second ? 1u : 0u;
  uint rows = uvec3(rows0, rows1, rows2)[slot];
  tile -= uvec3(0u, second, third)[slot];
  if (tile >= tiles_of(rows)) return;

  uint row = (tile * TEAMS + thread_id() / LANES) * ROWS;
  vec4 sums[TOKENS], gates[TOKENS];
  if (slot == 1u || ENDING >= GATED) multiply(sums, w1, rows, row);
  [[unroll]] for (uint t = 0u; t < TOKENS; ++t)
    gates[t] = sums[t];
  if (slot == 0u) multiply(sums, w0, rows, row);
  if (slot == 2u) multiply(sums, w2, rows, row);
  vec4 factors = norm_factors();
  if (thread_id() % LANES != 0u) return;
  [[unroll]] for (uint t = 0u; t < TOKENS; ++t) {
    [[unroll]] for (uint r = 0u; r < ROWS; ++r) {
      if (t >= live_tokens || row + r >= rows) continue;
      uint at = (first_token + t) * rows + row + r;
      float product = sums[t][r] * factors[t];
      float result = ENDING >= GATED ? gated(ENDING - GATED, gates[t][r] * factors[t], product)
                                     : finish(ENDING, product, other, at);
      store_float(uvec3(y0, y1, y2)[slot], at, result);
    }
  }
}

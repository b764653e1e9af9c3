// Many tokens times a matrix, on matrix cores. Weights are decoded to halves in shared memory, 32
// columns at a time, while the next 32 load. Four subgroups each keep a quarter of the tile's sums.
#include "cooperative.glsl"
#include "tile_rows.glsl"

#define WORKERS 4u  // Subgroups, two by two.

const uint DOWN = TILE_TOKENS / 2u / M;
const uint ACROSS = TILE_ROWS / 2u / N;

// 32 halves and 8 spare, which keep neighbouring rows on different banks.
const uint STRIDE = 5u;
shared uvec4 weight_tile[TILE_ROWS * STRIDE];
shared uvec4 token_tile[TILE_TOKENS * STRIDE];
shared float spilled[WORKERS * M * N];

const uint OWN_EIGHTS = (TILE_TOKENS * 4u + THREADS - 1u) / THREADS;
uvec4 eights[OWN_EIGHTS];

// An E8M0 scale has the range of a float, and a half has not. So each row is divided by a power of
// two that puts its largest scale at 2^12, and its sums are multiplied by that.
const bool SHIFTED = (w_format >> SCHEME_AT & 7u) == E8M0;
shared int row_shifts[SHIFTED ? TILE_ROWS : 1u];

void find_shifts(uint steps) {
  for (uint i = thread_id(); i < TILE_ROWS; i += THREADS) {
    uint first = weight_row(i) * steps, largest = 14u;  // 2^shift must be normal.
    for (uint at = first; at < first + steps; ++at) {
      largest = max(largest, own_scales(fetch_group(w, at), w.format).scales.y);
    }
    row_shifts[i] = int(largest) - 140;
  }
  barrier();
}

void fetch_tokens(uint step, uint steps) {
  [[unroll]] for (uint n = 0u; n < OWN_EIGHTS; ++n) {
    uint i = n * THREADS + thread_id(), token = token_row(i / 4u);
    eights[n] = load4(halves, (token * steps + step) * 4u + i % 4u);
  }
}

void stage(uint step) {
  [[unroll]] for (uint n = 0u; n < OWN_PIECES; ++n) {
    uint i = n * THREADS + thread_id();
    if (i >= TILE_PIECES) continue;
    Group piece = unpacked(w, pieces[n]);
    // This takes the row's shift off the exponent. What falls below 0 is too small for a half.
    if (SHIFTED) piece.scales.y = uint(max(int(piece.scales.y) - row_shifts[i], 0));
    [[unroll]] for (uint k = 0u; k < 4u / ROW_PIECES; ++k) {
      uvec4 eight = piece_halves(piece, w.format, RAGGED != 0u, 2u * k);
      weight_tile[i / ROW_PIECES * STRIDE + i % ROW_PIECES + k] =
          ROW_PIECES > 1u && is_padding(i, step) ? uvec4(0u) : eight;
    }
  }
  [[unroll]] for (uint n = 0u; n < OWN_EIGHTS; ++n) {
    uint i = n * THREADS + thread_id();
    if (i < TILE_TOKENS * 4u) token_tile[i / 4u * STRIDE + i % 4u] = eights[n];
  }
}

// Which thread holds which sum is the driver's secret, so they leave through shared memory.
void write_out(Sums sums, uint from_token, uint from_row) {
  uint base = gl_SubgroupID * M * N;
  coopMatStore(sums, spilled, base, N, BY_ROWS);
  subgroup_sync();
  [[dont_unroll]] for (uint i = gl_SubgroupInvocationID; i < M * N; i += gl_SubgroupSize) {
    uint token = from_token + i / N, row = from_row + i % N;
    if (token >= span.end || row >= rows) continue;
    float product = spilled[base + i] * load_float(factors, token);
    if (SHIFTED) product *= as_float(uint(127 + row_shifts[row % TILE_ROWS]) << 23u);
    store_result(token, row, product);
  }
  subgroup_sync();
}

KERNEL tiled_cores(In halves, In factors, In other, In routes, Values w, Out y, Constant RAGGED,
                   Constant TILE_ROWS, Constant TILE_TOKENS, Constant M, Constant N, Constant K,
                   uint ending, uint experts, uint rows, uint width, uint fewest, uint most,
                   Size tokens) {
  if (!find_tile()) return;
  uint steps = (width + 31u) / 32u;
  uint own_row = gl_SubgroupID % 2u * ACROSS * N, own_token = gl_SubgroupID / 2u * DOWN * M;

  Sums sums[DOWN][ACROSS];
  [[unroll]] for (uint d = 0u; d < DOWN; ++d) {
    [[unroll]] for (uint a = 0u; a < ACROSS; ++a)
      sums[d][a] = Sums(0.0);
  }
  prepare_levels(w.format);
  if (SHIFTED) find_shifts(steps);
  for (uint step = 0u; step <= steps; ++step) {
    if (step > 0u) stage(step - 1u);
    barrier();
    fetch_weights(min(step, steps - 1u));
    fetch_tokens(min(step, steps - 1u), steps);
    if (step == 0u) continue;
    [[dont_unroll]] for (uint k = 0u; k < 4u; k += K / 8u) {
      Left left[DOWN];
      [[unroll]] for (uint d = 0u; d < DOWN; ++d) {
        load_left(left[d], token_tile, (own_token + d * M) * STRIDE + k, STRIDE, BY_ROWS);
      }
      [[unroll]] for (uint a = 0u; a < ACROSS; ++a) {
        Right right;
        load_right(right, weight_tile, (own_row + a * N) * STRIDE + k, STRIDE, BY_COLUMNS);
        [[unroll]] for (uint d = 0u; d < DOWN; ++d) {
          sums[d][a] = coopMatMulAdd(left[d], right, sums[d][a]);
        }
      }
    }
    barrier();
  }
  // The sums are picked by comparison, since indexing them would push them out of registers.
  [[dont_unroll]] for (uint i = 0u; i < DOWN * ACROSS; ++i) {
    Sums picked = sums[0][0];
    [[unroll]] for (uint j = 1u; j < DOWN * ACROSS; ++j) {
      if (j == i) picked = sums[j / ACROSS][j % ACROSS];
    }
    write_out(picked, span.first + own_token + i / ACROSS * M,
              first_row + own_row + i % ACROSS * N);
  }
}

// Products that sum over a matrix's rows, as gradients do. The weights keep their one layout.
#include "blocks.h"
#include "eights.h"
#include "spans.h"

// Decodes `length` rows of w from `first` into halves[width, length], which a tuned product can
// read as a matrix. Rows past the last are zeros. A thread takes eight columns of two rows; four
// neighbours share a group of codes, and every fourth fills the same run of the result.
KERNEL turn_to_halves(Values w, Out halves, uint first, uint length, uint rows, uint width,
                      Size count) {
  uint at = item_id(), pairs = length / 2u, pair = at / 4u % pairs;
  uint column = at / 4u / pairs * 32u + at % 4u * 8u, words[8];
  if (at >= count) return;
  UNROLLED for (uint i = 0u; i < 8u; ++i) words[i] = 0u;
  for (uint row = first + 2u * pair; row < first + 2u * pair + 2u; ++row) {
    Eight eight = load_eight(w, row, column, width, row < rows);
    UNROLLED for (uint i = 0u; i < 8u; ++i) {
      words[i] = words[i] >> 16u | to_half(eight.values[i]) << 16u;
    }
  }
  UNROLLED for (uint i = 0u; i < 8u; ++i) {
    if (column + i < width) store(halves, (column + i) * pairs + pair, words[i]);
  }
}

// The columns of x that meet those rows, padded likewise.
KERNEL pad_columns(In x, Out y, uint first, uint length, uint width, Size count) {
  uint at = item_id(), column = first + at % length;
  if (at < count) store(y, at, column < width ? load(x, at / length * width + column) : 0u);
}

// x[tokens, rows] times w[rows, width], or times each token's expert. A tile has up to TALL tokens
// of one expert, for which each weight is decoded once: at every step a thread decodes eight.
KERNEL transposed_tiles(In x, Values w, In routes, In sources, Out y, Shared board, uint experts,
                        uint rows, uint width, Size tokens) {
  uint across = tiles_of(width, BROAD), spans = span_count(experts, tokens, TALL);
  if (group_id() >= spans * across) return;
  Span span = span_at(routes, experts, tokens, TALL, group_id() / across);
  if (span.first >= span.end) return;
  uint first = group_id() % across * BROAD, line = thread_id() / 8u, place = thread_id() % 8u * 8u;
  Block sums = blank_block();
  for (uint term = 0u; term < rows; term += STEP) {
    for (uint turn = 0u; turn < TALL * STEP / THREADS; ++turn) {
      uint i = turn * THREADS + thread_id(), token = span.first + i / STEP, word = 0u;
      if (token < span.end && term + i % STEP < rows) {
        word = load(x, (experts == 0u ? token : load(sources, token)) * rows + term + i % STEP);
      }
      post(board, left_at(i % STEP, i / STEP), word);
    }
    uint row = term + line;
    Eight eight = load_eight(w, span.expert * rows + row, first + place, width, row < rows);
    UNROLLED for (uint i = 0u; i < 8u; ++i) {
      post(board, right_at(line, place + i), as_uint(eight.values[i]));
    }
    sums = add_step(board, sums, span.end - span.first);
  }
  UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
    uint token = span.first + own_row(i);
    uint start = token < span.end ? result_row(routes, experts, spans, token) * width : 0u;
    UNROLLED for (uint j = 0u; j < OWN_COLUMNS; ++j) {
      uint column = first + own_column(j);
      if (token < span.end && column < width) {
        store_float(y, start + column, sums.cells[i * OWN_COLUMNS + j]);
      }
    }
  }
}

// y[parts, height, width] from a[tokens, height] and b[tokens, width]. An adapter's gradient has
// too few tiles to fill a device, so each part sums `length` tokens, or what is left of them.
KERNEL outer_parts(In a, In b, Out y, Shared board, uint height, uint width, uint parts,
                   uint length, Size tokens) {
  uint across = tiles_of(width, BROAD), down = tiles_of(height, TALL);
  uint part = group_id() / across / down;
  if (part >= parts) return;
  uint row = group_id() / across % down * TALL, column = group_id() % across * BROAD;
  uint end = (part + 1u) * length < tokens ? (part + 1u) * length : tokens;
  Block sums = blank_block();
  for (uint term = part * length; term < end; term += STEP) {
    stage_rows(board, 0u, TALL, make_matrix(a, 0u, height, end, height), term, row);
    stage_rows(board, TALL, BROAD, make_matrix(b, 0u, width, end, width), term, column);
    sums = add_step(board, sums, height - row);
  }
  store_block(y, sums, (part * height + row) * width + column, width, height - row, width - column);
}

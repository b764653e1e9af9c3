// Which keys a token sees, and where they are. A bad index is reported, and nothing is read by it.
#include "sinks.h"

#define LOWEST (-3.0e38f)  // The score of a key that is not seen.

STRUCT(Paging) {
  In sequences;
  In positions;
  In ends;
  In page_table;
  Fault fault;
  uint tokens;
  uint sequence_count;
  uint pages;
  uint table_width;
  uint page_size;
  uint kv_heads;
  uint window;
};

// Fills a Paging from the parameters of these names, which every attention kernel has.
#define READ_PAGING(p)               \
  p.sequences = sequences;           \
  p.positions = positions;           \
  p.ends = ends;                     \
  p.page_table = page_table;         \
  p.fault = fault;                   \
  p.tokens = tokens;                 \
  p.sequence_count = sequence_count; \
  p.pages = pages;                   \
  p.table_width = table_width;       \
  p.page_size = PAGE_SIZE;           \
  p.kv_heads = kv_heads;             \
  p.window = window

STRUCT(Sight) {
  uint sequence;
  uint start;
  uint end;
};

FUNCTION Sight blind() {
  Sight sight;
  sight.sequence = sight.start = sight.end = 0u;
  return sight;
}

// Whether it is as in a decode step: neither neighbour is of its sequence. The engine puts those
// first, so only as many tokens as there are sequences need be looked at.
FUNCTION bool is_lone(Paging p, uint token) {
  if (token >= p.sequence_count) return false;
  uint own = load(p.sequences, token);
  return !(token > 0u && load(p.sequences, token - 1u) == own) &&
         !(token + 1u < p.tokens && load(p.sequences, token + 1u) == own);
}

FUNCTION bool in_range(Paging p, uint index, uint bound) {
  if (index >= bound) report(p.fault, index, bound);
  return index < bound;
}

FUNCTION Sight sight_of(Paging p, uint token) {
  Sight sight;
  sight.sequence = load(p.sequences, token);
  sight.end = load(p.ends, token);
  int position = to_int(load(p.positions, token));
  bool cut = p.window != 0u && position >= to_int(p.window);
  sight.start = cut ? to_uint(position) - p.window + 1u : 0u;
  if (to_int(sight.end) <= 0 || sight.end <= sight.start) return blind();
  bool sound = in_range(p, sight.sequence, p.sequence_count) && in_range(p, 0u, p.pages) &&
               in_range(p, (sight.end - 1u) / p.page_size, p.table_width);
  return sound ? sight : blind();
}

// Tokens can share their reads of the cache while what they see, together, has no gap.
FUNCTION bool adjoins(Sight span, Sight next) {
  return next.sequence == span.sequence && next.start <= span.end && next.end > span.start;
}

FUNCTION Sight widened(Sight span, Sight next) {
  if (next.start < span.start) span.start = next.start;
  if (next.end > span.end) span.end = next.end;
  return span;
}

// The pool row at which a key's page starts, for one KV head.
FUNCTION uint page_row(Paging p, uint sequence, uint kv_head, uint key) {
  uint page = load(p.page_table, sequence * p.table_width + key / p.page_size);
  return ((in_range(p, page, p.pages) ? page : 0u) * p.kv_heads + kv_head) * p.page_size;
}

FUNCTION uint row_of_key(Paging p, uint sequence, uint kv_head, uint key) {
  return page_row(p, sequence, kv_head, key) + key % p.page_size;
}

// Which keys a token sees, and where they are. A bad index is reported, and nothing is read by it.

struct Sight {
  uint sequence;
  uint start;
  uint end;
};

const Sight BLIND = Sight(0u, 0u, 0u);
const float LOWEST = -3.0e38;

// Whether neither neighbour is of its sequence, as in a decode step.
bool is_lone(uint token) {
  uint own = load(sequences, token);
  return !(token > 0u && load(sequences, token - 1u) == own) &&
         !(token + 1u < tokens && load(sequences, token + 1u) == own);
}

Sight sight_of(uint token) {
  Sight sight = Sight(load(sequences, token), 0u, uint(max(int(load(ends, token)), 0)));
  int position = int(load(positions, token));
  if (window != 0u && position >= int(window)) sight.start = uint(position) - window + 1u;
  if (sight.end <= sight.start) return BLIND;
  if (sight.sequence >= sequence_count) {
    report(fault, sight.sequence, sequence_count);
    return BLIND;
  }
  if ((sight.end - 1u) / PAGE_SIZE >= table_width) {
    report(fault, (sight.end - 1u) / PAGE_SIZE, table_width);
    return BLIND;
  }
  if (pages == 0u) report(fault, 0u, 0u);
  return pages == 0u ? BLIND : sight;
}

// The pool row at which a key's page starts, for one KV head.
uint page_row(uint sequence, uint kv_head, uint key) {
  uint page = load(page_table, sequence * table_width + key / PAGE_SIZE);
  if (page >= pages) {
    report(fault, page, pages);
    page = 0u;
  }
  return (page * kv_heads + kv_head) * PAGE_SIZE;
}

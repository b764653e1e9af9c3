// Attention for prompts. A work group takes a tile of consecutive queries of one KV head, QUERIES
// to a sub-group, and decodes each block of keys and values into local memory once for them all. A
// tile may hold several sequences, so it is taken in runs of tokens whose keys adjoin.
#include "flash.hpp"

// Local memory has a line of PITCH 16-byte units for each four columns, a unit for each key. The
// spare one lets lanes read across the lines as fast as along them.
#define PITCH 17u

FUNCTION uint unit(uint column, uint key) { return column / 4u * PITCH + key; }

FUNCTION void stage(Shared lines, Values pool, uint row, uint width) {
#pragma unroll 1
  for (uint column = 8u * sub_group_id(); column < width; column += 8u * SUB_GROUPS) {
    Eight eight = load_row<8>(pool, row, column, width, width % 8u);
    store_four(lines, unit(column, lane_id()), eight, 0u);
    store_four(lines, unit(column + 4u, lane_id()), eight, 4u);
  }
}

// Lone tokens are left to `attention`.
FUNCTION Sight tiled_sight(const Paging& paging, uint token) {
  return is_lone(paging, token) ? blind() : sight_of(paging, token);
}

KERNEL attention_tiles(In q, In sequences, In positions, In ends, In page_table, Values keys,
                       Values values, In sinks, Out y, Shared board, Fault fault,
                       Constant KEY_WIDTH, Constant VALUE_WIDTH, Constant QUERIES, uint PAGE_SIZE,
                       uint board_words, uint sink_count, uint kv_heads, uint group,
                       uint table_width, uint window, float scale, Size tokens, Size sequence_count,
                       Size pages) {
  Paging paging;
  READ_PAGING(paging);
  uint count = tokens * group, size = QUERIES * SUB_GROUPS, tiles = (count + size - 1u) / size;
  if (group_id() >= tiles * kv_heads) return;
  // The last tiles of a prompt see the most keys, so they start first.
  uint kv_head = group_id() % kv_heads, tile = (tiles - 1u - group_id() / kv_heads) * size;
  uint own = tile + QUERIES * sub_group_id(), last = (least(tile + size, count) - 1u) / group;
  Shared value_lines = board + (KEY_WIDTH + 7u) / 8u * 8u * PITCH;
  auto key = [&](uint column) INLINE {
    return Eight(load_floats<4>(board, unit(column, lane_id())),
                 load_floats<4>(board, unit(column + 4u, lane_id())));
  };
  auto value = [&](uint j, uint column)
                   INLINE { return load_floats<4>(value_lines, unit(column, j)); };

#pragma unroll 1
  for (uint run = tile / group, end; run <= last; run = end) {
    if (is_lone(paging, run)) {
      end = run + 1u;
      continue;
    }
    Sight span = sight_of(paging, run);
#pragma unroll 1
    for (end = run + 1u; end <= last; ++end) {
      Sight next = tiled_sight(paging, end);
      if (!adjoins(span, next)) break;
      span = widened(span, next);
    }

    // Lane r looks up query r. One outside the run sees nothing, and stays in bounds.
    uint query = own + lane_id(), token = query / group;
    bool inside = lane_id() < QUERIES && token >= run && token < end;
    Sight sight = inside ? sight_of(paging, token) : blind();
    uint row = inside ? (token * kv_heads + kv_head) * group + query % group : 0u;
    Queries queries;
    EACH_QUERY(r) {
      auto theirs = [&](uint number) INLINE { return sycl::group_broadcast(lanes(), number, r); };
      begin(queries[r], theirs(row), {0u, theirs(sight.start), theirs(sight.end)});
    }
#pragma unroll 1
    for (uint first = span.start / LANES * LANES; first < span.end; first += LANES) {
      uint key_row = own_key(paging, span, kv_head, first);
      stage(board, keys, key_row, KEY_WIDTH);
      stage(value_lines, values, key_row, VALUE_WIDTH);
      sync();
      if (sycl::any_of_group(lanes(), first < sight.end && first + LANES > sight.start)) {
        take_keys(queries, q, scale, first, 1u, key, value);
      }
      sync();
    }
    EACH_QUERY(r) if (own + r >= run * group && own + r < end * group) {
      float factor = normalizer(queries[r], lane_sum(queries[r].total), sinks, sink_count);
      store_mixed(y, queries[r].row, queries, r, factor);
    }
  }
}

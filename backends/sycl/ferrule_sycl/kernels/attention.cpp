// Attention for tokens that are decoded. A sub-group takes one token, QUERIES query heads of one KV
// head, and one split of the keys, straight from the cache. Blocks of keys are dealt to the splits
// by their position, so a token's sums never depend on the rest of its batch.
#include "flash.hpp"
#include "splits.h"

// It takes only the `leading` tokens. With `only_lone`, those that are not lone get zeros, and are
// left to `attention_tiles`. With more than one split, `join_splits` makes the result.
KERNEL attention(In q, In sequences, In positions, In ends, In page_table, Values keys,
                 Values values, In sinks, Out y, Out parts, Out tallies, Fault fault,
                 Constant KEY_WIDTH, Constant VALUE_WIDTH, Constant QUERIES, Constant AHEAD,
                 uint PAGE_SIZE, uint sink_count, uint kv_heads, uint group, uint room,
                 uint most_splits, uint only_lone, uint table_width, uint window, float scale,
                 Size leading, Size tokens, Size sequence_count, Size pages) {
  Paging paging;
  READ_PAGING(paging);
  uint taken = least(leading, tokens), splits = split_count(taken, room, most_splits);
  uint bunches = (group + QUERIES - 1u) / QUERIES, job = group_id() * SUB_GROUPS + sub_group_id();
  if (job >= taken * kv_heads * splits * bunches) return;
  // Bunches that read the same keys are neighbours, and so share a first-level cache.
  uint first_head = job % bunches * QUERIES, split = job / bunches % splits;
  uint pair = job / bunches / splits, token = pair / kv_heads, kv_head = pair % kv_heads;
  Sight sight = only_lone == 0u || is_lone(paging, token) ? sight_of(paging, token) : blind();

  Queries queries;
  EACH_QUERY(r) begin(queries[r], pair * group + least(first_head + r, group - 1u), sight);
  uint block = first_block(sight.start / LANES, split, splits);
#pragma unroll 1
  for (; block * LANES < sight.end; block += splits) {
    uint row = own_key(paging, sight, kv_head, block * LANES);
    auto key = [&](uint column)
                   INLINE { return load_row<8>(keys, row, column, KEY_WIDTH, KEY_WIDTH % 8u); };
    auto value = [&](uint j, uint column) INLINE {
      uint theirs = sycl::group_broadcast(lanes(), row, j);
      return load_row<4>(values, theirs, column, VALUE_WIDTH, VALUE_WIDTH % 4u);
    };
    take_keys(queries, q, scale, block * LANES, AHEAD, key, value);
  }

  EACH_QUERY(r) if (first_head + r < group) {
    uint part = queries[r].row * splits + split;
    float total = lane_sum(queries[r].total);
    if (splits > 1u && lane_id() < 2u) {
      store_float(tallies, 2u * part + lane_id(), lane_id() == 0u ? queries[r].peak : total);
    }
    float factor = splits > 1u ? 1.0f : normalizer(queries[r], total, sinks, sink_count);
    store_mixed(splits > 1u ? parts : y, part, queries, r, factor);
  }
}

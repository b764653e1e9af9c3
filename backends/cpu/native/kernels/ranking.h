// The order of `top_k` and `route`: the largest first, the earlier of equals, and a NaN last.
#pragma once

#include "simd.h"

namespace ferrule {

// Each value and its index become one integer that sorts that way. `keys` has room for `count`.
inline void rank_largest(const float* values, int64_t count, int64_t k, int64_t* keys,
                         int32_t* indices) {
  for (int64_t i = 0; i < count; ++i) {
    int32_t bits = std::bit_cast<int32_t>(values[i]), size = bits & 0x7FFFFFFF;
    int64_t place = size > 0x7F800000 ? INT32_MAX : bits < 0 ? size : -size;
    keys[i] = place << 32 | i;
  }
  std::partial_sort(keys, keys + k, keys + count);
  for (int64_t i = 0; i < k; ++i) indices[i] = int32_t(keys[i]);
}

}  // namespace ferrule

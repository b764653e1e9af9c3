// Orders values by size and then by index, so that no two are equal. A value's place is then the
// count of those ahead of it, and ties and NaNs cost nothing more.
#include "arithmetic.h"

// An i32 in the order of the floats, with NaN lowest and both zeros equal.
FUNCTION uint ordered(uint bits) {
  return is_nan(bits) ? LOWEST_INT : bits >= LOWEST_INT ? LOWEST_INT - bits : bits;
}

FUNCTION bool is_ahead(uint key, uint index, uint other_key, uint other_index) {
  return to_int(key) > to_int(other_key) || (key == other_key && index < other_index);
}

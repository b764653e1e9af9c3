// A team is some neighbouring threads, a power of two, that pool results in local memory. Where it
// is made of whole sub-groups, each joins its own results first, and fewer must be read back. The
// compiler chooses a sub-group's size for each kernel, so only the kernel can ask.

#if SUBGROUPS

// How many neighbours hold the same result after a join.
FUNCTION uint joined_lanes(uint lanes) {
  return lanes % get_max_sub_group_size() == 0u ? get_max_sub_group_size() : 1u;
}
FUNCTION float join_sum(float own, uint joined) {
  return joined > 1u ? sub_group_reduce_add(own) : own;
}
FUNCTION float join_max(float own, uint joined) {
  return joined > 1u ? sub_group_reduce_max(own) : own;
}

#else

FUNCTION uint joined_lanes(uint lanes) { return 1u; }
FUNCTION float join_sum(float own, uint joined) { return own; }
FUNCTION float join_max(float own, uint joined) { return own; }

#endif

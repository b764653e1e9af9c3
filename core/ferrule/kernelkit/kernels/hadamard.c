// The fast Hadamard transform, with a thread for each value. Neighbours trade values through the
// board. Where `size` is more than a work group, each thread first sums across those for itself.

KERNEL hadamard(In x, Out y, Shared board, uint size, float factor, Size count) {
  uint at = item_id(), team = size < THREADS ? size : THREADS, within = at % size;
  float value = 0.0f;
  for (uint i = 0u; at < count && i < size; i += team) {
    float term = load_float(x, at - within + i + within % team);
    uint common_bits = i & within;
    for (uint reach = 8u; reach > 0u; reach /= 2u) common_bits ^= common_bits >> reach;
    value += common_bits % 2u == 0u ? term : -term;
  }
  for (uint reach = 1u; reach < team; reach *= 2u) {
    post(board, thread_id(), as_uint(value));
    sync();
    float other = as_float(peek(board, thread_id() ^ reach));
    value = (thread_id() & reach) == 0u ? other + value : other - value;
    sync();
  }
  if (at < count) store_float(y, at, value * factor);
}

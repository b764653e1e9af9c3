// A thread for each result. It decodes a group's scale once for its 32 weights.
KERNEL q8_matmul(In x, Values w, Out y, uint rows, uint groups, Size count) {
  uint at = item_id();
  if (at >= count) return;
  float total = 0.0f;
  for (uint g = 0u; g < groups; ++g) {
    Group group = load_group(w, at % rows * groups + g);
    uint first = (at / rows * groups + g) * 32u;
    float sum = 0.0f;
    UNROLLED for (uint i = 0u; i < 32u; ++i) {
      float code = signed_byte(signed_codes(group, w.format, i / 4u), i % 4u);
      sum = mad(code, load_float(x, first + i), sum);
    }
    total = mad(group_scale(group, w.format, 0u), sum, total);
  }
  store_float(y, at, total);
}

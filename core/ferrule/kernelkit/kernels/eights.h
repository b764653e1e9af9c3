// Decodes eight neighbours in a row of a matrix of any type, with one look at their scales.
STRUCT(Eight) { float values[8]; };

// `column` is a multiple of 8. Past the row's `width`, or if the row is not `present`, zeros.
FUNCTION Eight load_eight(Values w, uint row, uint column, uint width, bool present) {
  Eight eight;
  uint at = row * width + column;
  UNROLLED for (uint i = 0u; i < 8u; ++i) eight.values[i] = 0.0f;
  if (!present || column >= width) return eight;
  if (kind_of(w.format) != PLANES) {
    UNROLLED for (uint i = 0u; i < 8u; ++i) {
      if (column + i < width) eight.values[i] = as_float(load_simple(w, at + i));
    }
    return eight;
  }
  Group group = own_scales(fetch_group(w, at / 32u), w.format);
  float scale = group_scale(group, w.format, at / 16u % 2u);
  float minimum = group_minimum(group, w.format, at / 16u % 2u);
  for (uint k = at / 4u % 8u; k < at / 4u % 8u + 2u; ++k) {
    uint codes =
        is_compressed(w.format) ? expanded_codes(w, group, k) : stored_codes(group, w.format, k);
    if (has_codebook(w.format)) codes = levels_of(w.format, codes);
    // Shifting the first four down keeps every index fixed, with one copy of the decoders.
    UNROLLED for (uint i = 0u; i < 4u; ++i) {
      float code = to_float(to_int((codes >> 8u * i & 255u) - zero_of(w.format)));
      eight.values[i] = eight.values[4u + i];
      eight.values[4u + i] = scale * code + minimum;
    }
  }
  return eight;
}

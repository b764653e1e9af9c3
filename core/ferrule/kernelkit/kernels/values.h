// Reads single values of a tensor of any type.

FUNCTION float signed_byte(uint word, uint at) {
  return to_float(to_int(word << (24u - 8u * at)) >> 24);
}

FUNCTION uint load_half(In words, uint at) {
  return load(words, at / 2u) >> (at % 2u * 16u) & 0xffffu;
}

// One value of a type without blocks, as the bits of an f32. An i32 comes back as it is.
FUNCTION uint load_plain(Values v, uint at) {
  uint word = load(v.words, v.format == WORDS ? at : at / 2u), bits = word >> (at % 2u * 16u);
  return v.format == WORDS ? word : v.format == F16 ? as_uint(from_half(bits)) : bits << 16u;
}

// A whole number times 2^-128, by its bits, since a GPU may flush what is subnormal.
FUNCTION uint tiny_multiple(float count) {
  if (fabs(count) >= 4.0f) return as_uint(count) - (128u << 23u);
  return (as_uint(count) & 0x80000000u) | to_uint(fabs(count)) << 21u;
}

FUNCTION uint load_planar(Values v, uint at) {
  uint k = at / 4u % 8u, side = k / 4u;
  Group group = own_scales(fetch_group(v, at / 32u), v.format);
  uint four =
      is_compressed(v.format) ? expanded_codes(v, group, k) : stored_codes(group, v.format, k);
  uint stored = four >> (at % 4u * 8u) & 255u;
  if (has_codebook(v.format)) stored = level(v.format, stored);
  float code = to_float(to_int(stored - zero_of(v.format)));
  if (scheme_of(v.format) == E8M0 && group.scales.y < 2u) {
    return tiny_multiple(code * to_float(1u + group.scales.y));
  }
  float value = group_scale(group, v.format, side) * code;
  return as_uint(has_minimum(v.format) ? value + group_minimum(group, v.format, side) : value);
}

// These two count in halves: where the stored block of value `at` starts, and where its code is.
FUNCTION uint stored_block(uint format, uint at) {
  return at / 32u * (format == STORED_Q8_0 ? 17u : 9u);
}
FUNCTION uint stored_pair(uint format, uint at) {
  return stored_block(format, at) + 1u + at % (format == STORED_Q8_0 ? 32u : 16u) / 2u;
}

// Four stored bytes as four signed codes, for values on the same side of their block as `at`.
FUNCTION uint stored_bytes(uint format, uint word, uint at) {
  if (format == STORED_Q8_0) return word;
  return ((word >> (at % 32u / 16u * 4u) & 0x0f0f0f0fu) + 0x78787878u) ^ 0x80808080u;
}

// For a tensor that has no blocks, or those of Q8_0 or Q4_0, as a pool of the cache may. It spares
// a kernel the code for every other format.
FUNCTION uint load_simple(Values v, uint at) {
  if (v.format < STORED_Q8_0) return load_plain(v, at);
  uint format = v.format, scale = stored_block(format, at), pair = stored_pair(format, at);
  uint flipped = 0u;
  if (!is_stored(format)) {
    bool wide = bits_of(format) == 8u;
    scale = 2u * bits_of(format) * v.groups + at / 32u;
    pair = 8u * ((wide ? at % 32u / 16u * v.groups : 0u) + at / 32u) + at % 16u / 2u;
    flipped = wide ? 0x8080u : 0u;
    format = wide ? STORED_Q8_0 : STORED_Q4_0;
  }
  float code = signed_byte(stored_bytes(format, load_half(v.words, pair) ^ flipped, at), at % 2u);
  return as_uint(from_half(load_half(v.words, scale)) * code);
}

// One value of any type, as the bits of an f32, or of an i32 if it is one.
FUNCTION uint load_bits(Values v, uint at) {
  return kind_of(v.format) == PLANES ? load_planar(v, at) : load_simple(v, at);
}

FUNCTION float load_float(In words, uint at) { return as_float(load(words, at)); }
FUNCTION void store_float(Out words, uint at, float value) { store(words, at, as_uint(value)); }

// This thread's place in the whole launch.
FUNCTION uint item_id() { return group_id() * THREADS + thread_id(); }

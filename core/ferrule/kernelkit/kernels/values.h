// Decodes a tensor of any type. Its format word holds one of these kinds in its low four bits.
#define WORDS 0u
#define F16 1u
#define BF16 2u
#define STORED_Q8_0 3u  // As in a file: a half, then 32 signed bytes. States are so.
#define PLANES 4u

// For planes, the rest of the word describes a value: scale * (code - zero) + minimum.
#define BITS_AT 4u
#define SCHEME_AT 8u
#define CODEBOOK_AT 12u
#define ZERO_AT 16u

// A tensor's planes of codes come first: 4 bits at a time, then 2, then 1. In a plane of b bits a
// group has b words, and its codes 4k to 4k + 3 are in the bytes of word k % b, from bit k / b * b.
// So one shift and mask gives four codes. Eight-bit codes take two planes of 16 whole bytes.
// The scales follow, in one of these schemes:
#define DIRECT 0u       // A half for each group.
#define DIRECT_PAIR 1u  // Two halves for each group: the scale and the minimum.
#define NESTED 2u       // A signed byte for each 16 values; then a half for each 8 groups.
#define NESTED_PAIR 3u  // For each 8 groups: two halves, and 6 + 6 bits for each group.

STRUCT(Values) {
  In words;
  uint format;
  uint groups;
};

// A group as it was loaded. Loading is apart from decoding so that a kernel can load ahead.
STRUCT(Group) {
  uvec4 low;
  uvec4 high;
  uvec4 scales;
  uint index;
};

FUNCTION Values make_values(In words, uint format, uint groups) {
  Values made;
  made.words = words;
  made.format = format;
  made.groups = groups;
  return made;
}

FUNCTION uint kind_of(uint format) { return format & 15u; }
FUNCTION uint bits_of(uint format) { return format >> BITS_AT & 15u; }
FUNCTION uint scheme_of(uint format) { return format >> SCHEME_AT & 15u; }
FUNCTION bool has_minimum(uint format) {
  return scheme_of(format) == DIRECT_PAIR || scheme_of(format) == NESTED_PAIR;
}
FUNCTION bool has_codebook(uint format) { return (format >> CODEBOOK_AT & 15u) != 0u; }
FUNCTION float zero_of(uint format) { return to_float(format >> ZERO_AT); }

FUNCTION uint pick(uvec4 words, uint at) {
  return at < 2u ? (at == 0u ? words.x : words.y) : (at == 2u ? words.z : words.w);
}

FUNCTION float signed_byte(uint word, uint at) {
  return to_float(to_int(word << (24u - 8u * at)) >> 24);
}

FUNCTION uint load_half(In words, uint at) {
  return load(words, at / 2u) >> (at % 2u * 16u) & 0xffffu;
}

FUNCTION Group load_group(Values v, uint index) {
  uint bits = bits_of(v.format), scheme = scheme_of(v.format), scales = bits * v.groups;
  Group group;
  group.index = index;
  group.low = load4(v.words, index);
  group.high.x = group.high.y = group.high.z = group.high.w = 0u;
  group.scales = group.high;
  if (bits == 8u) group.high = load4(v.words, v.groups + index);
  if (bits == 5u) group.high.x = load(v.words, 4u * v.groups + index);
  if (bits == 6u) {
    group.high.x = load(v.words, 4u * v.groups + 2u * index);
    group.high.y = load(v.words, 4u * v.groups + 2u * index + 1u);
  }
  if (scheme == DIRECT) group.scales.x = load(v.words, scales + index / 2u);
  if (scheme == DIRECT_PAIR) group.scales.x = load(v.words, scales + index);
  if (scheme == NESTED_PAIR) group.scales = load4(v.words, scales / 4u + index / 8u);
  if (scheme == NESTED) {
    group.scales.x = load(v.words, scales + v.groups / 2u + index / 16u);
    group.scales.y = load(v.words, scales + index / 2u);
  }
  return group;
}

// IQ4_NL's levels, plus 128.
FUNCTION uint level(uint code) {
  uint word = code < 8u ? (code < 4u ? 0x3f2d1801u : 0x766a5d4fu)
                        : (code < 12u ? 0xa6998d81u : 0xf1d9c5b5u);
  return word >> (code % 4u * 8u) & 255u;
}

// Codes 4k to 4k + 3, one in each byte.
FUNCTION uint stored_codes(Group group, uint format, uint k) {
  uint bits = bits_of(format);
  if (bits == 8u) return k < 4u ? pick(group.low, k) : pick(group.high, k - 4u);
  uint codes = pick(group.low, k % 4u) >> (k / 4u * 4u) & 0x0f0f0f0fu;
  if (bits == 5u) codes |= (group.high.x >> k & 0x01010101u) << 4u;
  if (bits == 6u) codes |= (pick(group.high, k % 2u) >> (k / 2u * 2u) & 0x03030303u) << 4u;
  return codes;
}

// The same through the codebook, if any, and less their zero: four signed bytes. None carries into
// the next.
FUNCTION uint signed_codes(Group group, uint format, uint k) {
  uint codes = stored_codes(group, format, k), zero = format >> ZERO_AT;
  if (has_codebook(format)) {
    codes = level(codes & 15u) | level(codes >> 8u & 15u) << 8u | level(codes >> 16u & 15u) << 16u |
            level(codes >> 24u) << 24u;
  }
  return zero == 0u ? codes : (codes + (128u - zero) * 0x01010101u) ^ 0x80808080u;
}

FUNCTION uint nested_pair(Group group) {
  uint at = group.index % 8u;
  uint low = (at < 4u ? group.scales.y : group.scales.z) >> (at % 4u * 8u) & 255u;
  return low | (group.scales.w >> (at * 4u) & 15u) << 8u;
}

// `side` is 0 for a group's first 16 values, and 1 for the rest.
FUNCTION float group_scale(Group group, uint format, uint side) {
  uint scheme = scheme_of(format), word = group.scales.x, odd = group.index % 2u;
  if (scheme == DIRECT) return from_half(word >> (odd * 16u));
  if (scheme == DIRECT_PAIR) return from_half(word);
  if (scheme == NESTED_PAIR) return from_half(word) * to_float(nested_pair(group) & 63u);
  return from_half(word >> (group.index / 8u % 2u * 16u)) *
         signed_byte(group.scales.y, 2u * odd + side);
}

FUNCTION float group_minimum(Group group, uint format) {
  if (!has_minimum(format)) return 0.0f;
  float minimum = from_half(group.scales.x >> 16u);
  if (scheme_of(format) == DIRECT_PAIR) return minimum;
  return -minimum * to_float(nested_pair(group) >> 6u);
}

// One value of a type without blocks, as the bits of an f32. An i32 comes back as it is.
FUNCTION uint load_plain(Values v, uint at) {
  uint word = load(v.words, v.format == WORDS ? at : at / 2u), bits = word >> (at % 2u * 16u);
  return v.format == WORDS ? word : v.format == F16 ? as_uint(from_half(bits)) : bits << 16u;
}

FUNCTION uint load_value(Values v, uint at) {
  uint within = at % 32u;
  if (v.format < STORED_Q8_0) return load_plain(v, at);
  if (v.format == STORED_Q8_0) {
    uint block = at / 32u * 17u;
    float code = signed_byte(load_half(v.words, block + 1u + within / 2u), within % 2u);
    return as_uint(from_half(load_half(v.words, block)) * code);
  }
  Group group = load_group(v, at / 32u);
  uint stored = stored_codes(group, v.format, within / 4u) >> (within % 4u * 8u) & 255u;
  float code = to_float(has_codebook(v.format) ? level(stored) : stored);
  return as_uint(group_scale(group, v.format, within / 16u) * (code - zero_of(v.format)) +
                 group_minimum(group, v.format));
}

FUNCTION float load_float(In words, uint at) { return as_float(load(words, at)); }
FUNCTION void store_float(Out words, uint at, float value) { store(words, at, as_uint(value)); }

// This thread's place in the whole launch.
FUNCTION uint item_id() { return group_id() * THREADS + thread_id(); }

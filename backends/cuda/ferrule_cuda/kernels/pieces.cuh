// Reads rows 16 bytes at a time, and compiles code once for each format.
constexpr uint WARP = 32u, ALL_LANES = 0xffffffffu;

template <uint VALUE>
struct Fixed {
  static constexpr uint value = VALUE;
};

// Calls `run` with the format as a type, so that its decoder has no branches.
template <class Run>
FUNCTION void with_format(uint format, Run run) {
#define RUN_FOR(each) \
  case each:          \
    return run(Fixed<each>());
  switch (format) { EACH_FORMAT(RUN_FOR) }
#undef RUN_FOR
}

FUNCTION uint lane_id() { return thread_id() % WARP; }
FUNCTION uint warp_id() { return thread_id() / WARP; }

// Over LANES neighbouring lanes.
template <uint LANES, class T>
FUNCTION T lane_sum(T part) {
#pragma unroll
  for (uint reach = 1u; reach < LANES; reach *= 2u) part += __shfl_xor_sync(ALL_LANES, part, reach);
  return part;
}

template <uint LANES, class T>
FUNCTION T lane_max(T part) {
#pragma unroll
  for (uint reach = 1u; reach < LANES; reach *= 2u) {
    T other = __shfl_xor_sync(ALL_LANES, part, reach);
    part = other > part ? other : part;
  }
  return part;
}

FUNCTION uint4 zeros() { return make_uint4(0u, 0u, 0u, 0u); }
FUNCTION uint two_halves(float low, float high) { return to_half(low) | to_half(high) << 16u; }

// `unpack_group`, without the time that it takes to inline and then drop what a format does not
// need.
template <uint FORMAT>
FUNCTION Group unpacked(Values v, const Group& fetched) {
  if constexpr ((FORMAT >> CODING_AT & 7u) < TRITS) {
    return own_scales(fetched, FORMAT);
  } else {
    return unpack_group(make_values(v.words, FORMAT, v.groups), fetched);
  }
}

FUNCTION uint four_levels(uint format, uint first) {
  return level(format, first) | level(format, first + 1u) << 8u | level(format, first + 2u) << 16u |
         level(format, first + 3u) << 24u;
}

// Codes 4k to 4k + 3 of a group, as unsigned bytes, and through the codebook if there is one.
FUNCTION uint codes_of(const Group& group, uint format, uint k) {
  uint codes = stored_codes(group, format, k);
  if (!has_codebook(format)) return codes;
  uint nibbles = __byte_perm(codes | codes >> 4u, 0u, 0x4420u), within = nibbles & 0x7777u;
  uint low = __byte_perm(four_levels(format, 0u), four_levels(format, 4u), within);
  uint high = __byte_perm(four_levels(format, 8u), four_levels(format, 12u), within);
  return __byte_perm(low, high, 0x3210u | (nibbles & 0x8888u) >> 1u);
}

// Eight values of a row as they were loaded, so that several loads can be in flight.
struct Eight {
  uint4 low, high;
};

// Stands for any width, of any type that `load_simple` reads. It is read value by value, and padded
// with zeros.
constexpr uint RAGGED = 15u;

FUNCTION uint aligned_format(uint format, uint width) {
  return width % 8u == 0u && kind_of(format) != PLANES ? format : RAGGED;
}

// Out of line, to keep the rare case from swelling every caller.
__device__ __noinline__ uint4 ragged_quad(Values v, uint first, uint column, uint width) {
  uint4 quad = zeros();
#pragma unroll 1
  for (uint i = 0u; i < 4u; ++i) {
    uint bits = column + i < width ? load_simple(v, first + column + i) : 0u;
    quad = make_uint4(quad.y, quad.z, quad.w, bits);
  }
  return quad;
}

// `column` is a multiple of 8, and below `width`.
template <uint FORMAT>
FUNCTION Eight load_eight(Values v, uint row, uint column, uint width) {
  uint at = row * width + column;
  if (FORMAT == WORDS) return {load4(v.words, at / 4u), load4(v.words, at / 4u + 1u)};
  if (FORMAT == F16 || FORMAT == BF16) return {load4(v.words, at / 8u), zeros()};
  if (is_stored(FORMAT)) {
    const unsigned short* block = (const unsigned short*)v.words + stored_block(FORMAT, at);
    const unsigned short* codes = block + stored_pair(FORMAT, at % 32u);
    uint shift = FORMAT == STORED_Q4_0 ? column % 32u / 16u * 4u : 0u;
    return {make_uint4(codes[0], codes[1], codes[2], codes[3]), make_uint4(*block, shift, 0u, 0u)};
  }
  return {ragged_quad(v, row * width, column, width),
          ragged_quad(v, row * width, column + 4u, width)};
}

template <uint FORMAT>
FUNCTION float value_of(const Eight& eight, uint i) {
  uint pair = pick(eight.low, i / 2u);
  if (FORMAT == F16) return from_half(pair >> i % 2u * 16u);
  if (FORMAT == BF16) return as_float(i % 2u == 0u ? pair << 16u : pair & 0xffff0000u);
  if (FORMAT == STORED_Q8_0) return signed_byte(pair, i % 2u) * from_half(eight.high.x);
  if (FORMAT == STORED_Q4_0) {
    return to_float(to_int(pair >> eight.high.y >> i % 2u * 8u & 15u) - 8) *
           from_half(eight.high.x);
  }
  return as_float(pick(i < 4u ? eight.low : eight.high, i % 4u));
}

template <uint FORMAT>
FUNCTION uint4 as_halves(const Eight& eight, float scale = 1.0f) {
  if (FORMAT == F16) return eight.low;
  auto pair = [&](uint i) {
    return two_halves(value_of<FORMAT>(eight, i) * scale, value_of<FORMAT>(eight, i + 1u) * scale);
  };
  return make_uint4(pair(0u), pair(2u), pair(4u), pair(6u));
}

// Eight floats of a row, at any width.
FUNCTION Eight load_floats(In x, uint row, uint column, uint width) {
  Values v = make_values(x, WORDS, 0u);
  if (width % 8u == 0u) return load_eight<WORDS>(v, row, column, width);
  return load_eight<RAGGED>(v, row, column, width);
}

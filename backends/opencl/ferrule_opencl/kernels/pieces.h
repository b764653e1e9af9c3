// Reads a row eight values at a time. A row is ragged if its width is no multiple of 8: it is then
// not aligned, so it is read value by value, and padded with zeros.

// FORMATS has the bits of all the kernel's formats. A compiler inlines decoders before it finds
// that they are not needed, which is slow, so the preprocessor leaves them out.
#define is_planar(format) ((FORMATS & PLANES) != 0u && kind_of(format) == PLANES)
#if (FORMATS >> CODING_AT & 7u) < TRITS
#define load_group(v, index) own_scales(fetch_group(v, index), v.format)
#endif

// Values 8k to 8k + 7 of a group.
FUNCTION float8 decode_eight(Group group, uint format, uint k) {
  uint2 codes =
      (uint2)(signed_codes(group, format, 2u * k), signed_codes(group, format, 2u * k + 1u));
  return convert_float8(as_char8(codes)) * group_scale(group, format, k / 2u) +
         group_minimum(group, format, k / 2u);
}

// `column` is a multiple of 8, and below `width`.
FUNCTION float8 load_eight(Values v, uint row, uint column, uint width, bool ragged) {
  uint at = row * width + column;
  if (ragged) {
    uint8 bits = 0u;
#pragma unroll 1
    for (uint i = 0u; i < 8u; ++i) {
      bits = bits.s12345670;
      bits.s7 = column + i < width ? load_plain(v, at + i) : 0u;
    }
    return as_float8(bits);
  }
  if (is_planar(v.format)) return decode_eight(load_group(v, at / 32u), v.format, at / 8u % 4u);
  if (v.format == F16) return vloada_half8(at / 8u, (const __global half*)v.words);
  if (v.format == BF16) return as_float8(convert_uint8(as_ushort8(load4(v.words, at / 8u))) << 16u);
  if (v.format == STORED_Q8_0) {
    const __global ushort* block = (const __global ushort*)v.words + stored_block(v.format, at);
    return convert_float8(as_char8(vload4(at % 32u / 8u, block + 1))) * from_half(*block);
  }
  if (v.format == STORED_Q4_0) {
    const __global ushort* block = (const __global ushort*)v.words + stored_block(v.format, at);
    uchar8 codes = as_uchar8(vload4(at % 16u / 8u, block + 1)) >> (uchar8)(at % 32u / 16u * 4u);
    return (convert_float8(codes & (uchar8)15) - 8.0f) * from_half(*block);
  }
  return as_float8((uint8)(load4(v.words, at / 4u), load4(v.words, at / 4u + 1u)));
}

FUNCTION float8 load_floats(In x, uint row, uint column, uint width, bool ragged) {
  return load_eight(make_values(x, WORDS, 0u), row, column, width, ragged);
}

FUNCTION float add_four(float total, float4 a, float4 b) {
  return mad(a.w, b.w, mad(a.z, b.z, mad(a.y, b.y, mad(a.x, b.x, total))));
}

FUNCTION float add_eight(float total, float8 a, float8 b) {
  return add_four(add_four(total, a.lo, b.lo), a.hi, b.hi);
}

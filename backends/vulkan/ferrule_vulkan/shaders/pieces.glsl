// Reads a row in pieces of 16 bytes or so: 32 values of a block format, or 8 of any other type.
// A row is ragged if its width is no multiple of 8. Such rows are not aligned, so they are read
// value by value, and padded with zeros.

bool is_planar(uint format) { return kind_of(format) == PLANES; }
uint piece_quads(uint format) { return is_planar(format) ? 8u : 2u; }

// The piece that has a row's `column`, which is a multiple of 8. `unpacked` readies it for use.
Group load_piece(Values v, uint row, uint column, uint width, bool ragged) {
  if (is_planar(v.format)) return fetch_group(v, row * (width / 32u) + column / 32u);
  Group piece = Group(uvec4(0u), uvec4(0u), uvec4(0u), 0u);
  uint at = row * width + column;
  if (ragged) {
    [[unroll]] for (uint i = 0u; i < 8u; ++i) {
      uint bits = column + i < width ? load_plain(v, at + i) : 0u;
      if (i < 4u) piece.low[i % 4u] = bits;
      if (i >= 4u) piece.high[i % 4u] = bits;
    }
  } else if (is_stored(v.format)) {
    uint first = stored_pair(v.format, at);
    piece.scales.x = load_half(v.words, stored_block(v.format, at));
    piece.index = column;
    uvec3 words = uvec3(load(v.words, first / 2u), load(v.words, first / 2u + 1u),
                        load(v.words, (first + 3u) / 2u));
    piece.low.xy = first % 2u == 0u ? words.xy : words.xy >> 16u | words.yz << 16u;
  } else {
    piece.low = load4(v.words, v.format == WORDS ? at / 4u : at / 8u);
    if (v.format == WORDS) piece.high = load4(v.words, at / 4u + 1u);
  }
  return piece;
}

Group unpacked(Values v, Group piece) {
  return is_planar(v.format) ? unpack_group(v, piece) : piece;
}

// The same for a pool, whose codes are never compressed.
Group pooled(Group piece, uint format) {
  return is_planar(format) ? own_scales(piece, format) : piece;
}

vec4 bytes_of(uint word) { return vec4(uvec4(word, word >> 8u, word >> 16u, word >> 24u) & 255u); }

shared float levels[16];

// The whole work group must call this before it decodes a format that may have a codebook.
void prepare_levels(uint format) {
  if (!has_codebook(format)) return;
  barrier();
  if (thread_id() < 16u) levels[thread_id()] = float(level(format, thread_id())) - 128.0;
  barrier();
}

// Values 4k to 4k + 3 of a piece; of a planar one, their codes less the zero.
vec4 raw_quad(Group piece, uint format, bool ragged, uint k) {
  if (is_planar(format)) {
    uint codes = stored_codes(piece, format, k);
    if (!has_codebook(format)) return bytes_of(codes) - float(zero_of(format));
    return vec4(levels[codes & 15u], levels[codes >> 8u & 15u], levels[codes >> 16u & 15u],
                levels[codes >> 24u]);
  }
  if (ragged || format == WORDS) return as_float(k == 0u ? piece.low : piece.high);
  if (is_stored(format)) {
    uint codes = stored_bytes(format, piece.low[k % 2u], piece.index);
    return (bytes_of(codes ^ 0x80808080u) - 128.0) * from_half(piece.scales.x);
  }
  uvec2 words = k == 0u ? piece.low.xy : piece.low.zw;
  if (format == F16) return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
  return as_float(uvec4(words << 16u, words & 0xffff0000u).xzyw);
}

vec4 piece_quad(Group piece, uint format, bool ragged, uint k) {
  vec4 raw = raw_quad(piece, format, ragged, k);
  if (!is_planar(format)) return raw;
  return raw * group_scale(piece, format, k / 4u) + group_minimum(piece, format, k / 4u);
}

// Which of its piece's quads starts at this column.
uint quad_at(uint format, uint column) { return column / 4u % piece_quads(format); }

// Values 4k to 4k + 3 of a row of f32, with zeros past its end.
vec4 float_quad(In x, uint row, uint k, uint width, bool ragged) {
  if (!ragged) {  // A load under a branch would be waited for before the next could start.
    vec4 loaded = as_float(load4(x, row * (width / 4u) + min(k, width / 4u - 1u)));
    return mix(vec4(0.0), loaded, bvec4(4u * k < width));
  }
  vec4 quad = vec4(0.0);
  [[unroll]] for (uint i = 0u; i < 4u; ++i) {
    if (4u * k + i < width) quad[i] = load_float(x, row * width + 4u * k + i);
  }
  return quad;
}

void store_quad(Out y, uint row, uint k, uint width, vec4 quad) {
  [[unroll]] for (uint i = 0u; i < 4u; ++i) {
    if (4u * k + i < width) store_float(y, row * width + 4u * k + i, quad[i]);
  }
}

// Four multiply-adds, where `total + dot(a, b)` would take five instructions.
float add_dot(float total, vec4 a, vec4 b) {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, total))));
}

#if CORES

// A conversion, because some drivers truncate in packHalf2x16.
uvec4 as_halves(vec4 first, vec4 second) {
  return uvec4(packFloat2x16(f16vec2(first.xy)), packFloat2x16(f16vec2(first.zw)),
               packFloat2x16(f16vec2(second.xy)), packFloat2x16(f16vec2(second.zw)));
}

// Quads k and k + 1 of a piece, as halves.
uvec4 piece_halves(Group piece, uint format, bool ragged, uint k) {
  if (format == F16 && !ragged) return piece.low;
  return as_halves(piece_quad(piece, format, ragged, k), piece_quad(piece, format, ragged, k + 1u));
}

#endif

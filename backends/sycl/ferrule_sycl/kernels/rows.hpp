// What the hot kernels share: sub-groups, wide loads from a row of any type, and dot products.
//
// A specialization constant cannot size an array. So arrays have their largest size, loops over
// them are unrolled here, and the device's compiler drops the turns that a constant rules out.
#define SUB_GROUPS (THREADS / LANES)

// Lanes are the vector, so arithmetic is on scalars. Only loads are wider.
template <uint N>
using Floats = sycl::marray<float, N>;
using Four = Floats<4>;
using Eight = Floats<8>;

FUNCTION sycl::sub_group lanes() { return item().get_sub_group(); }
FUNCTION uint lane_id() { return lanes().get_local_linear_id(); }
FUNCTION uint sub_group_id() { return lanes().get_group_linear_id(); }
FUNCTION float lane_sum(float part) {
  return sycl::reduce_over_group(lanes(), part, sycl::plus<float>());
}

FUNCTION uint least(uint a, uint b) { return a < b ? a : b; }
FUNCTION uint most(uint a, uint b) { return a > b ? a : b; }
FUNCTION Values floats(In words) { return make_values(words, WORDS, 0u); }

template <uint N>
FUNCTION sycl::vec<uint, N> load_words(In words, uint at) {
  return reinterpret_cast<const sycl::vec<uint, N>*>(words)[at];
}

template <uint N>
FUNCTION Floats<N> load_floats(In words, uint at) {
  sycl::vec<uint, N> bits = load_words<N>(words, at);
  Floats<N> values;
#pragma unroll
  for (uint i = 0u; i < N; ++i) values[i] = as_float(bits[i]);
  return values;
}

// Four of the values, from `first`, to the 16-byte unit `at`.
template <size_t N>
FUNCTION void store_four(Out words, uint at, const sycl::marray<float, N>& values, uint first) {
  reinterpret_cast<sycl::float4*>(words)[at] = {values[first], values[first + 1u],
                                                values[first + 2u], values[first + 3u]};
}

// N values from `column`, which is a multiple of N and below `width`. `ragged` says that the width
// may be no multiple of N: the row is then read value by value, and padded with zeros. Of
// the block formats, it reads only Q8_0 and Q4_0.
template <uint N>
FUNCTION Floats<N> load_row(Values v, uint row, uint column, uint width, bool ragged) {
  uint at = row * width + column;
  Floats<N> values;
  if (ragged || kind_of(v.format) == PLANES) {
#pragma unroll 1
    for (uint i = 0u; i < N; ++i) {
      float next = as_float(load_simple(v, column + i < width ? at + i : at));
#pragma unroll
      for (uint j = 1u; j < N; ++j) values[j - 1u] = values[j];
      values[N - 1u] = column + i < width ? next : 0.0f;
    }
  } else if (is_stored(v.format)) {
    // In halves. A block may start in the middle of a word, and four codes then lie across two.
    uint first = stored_pair(v.format, at);
    float scale = from_half(load_half(v.words, stored_block(v.format, at)));
#pragma unroll
    for (uint k = 0u; k < N / 4u; ++k) {
      uint low = load(v.words, first / 2u + k), high = load(v.words, (first + 1u) / 2u + k);
      uint codes = stored_bytes(v.format, first % 2u == 0u ? low : low >> 16u | high << 16u, at);
#pragma unroll
      for (uint i = 0u; i < 4u; ++i) values[4u * k + i] = scale * signed_byte(codes, i);
    }
  } else if (v.format == WORDS) {
    values = load_floats<N>(v.words, at / N);
  } else {
    sycl::vec<uint, N / 2u> pairs = load_words<N / 2u>(v.words, at / N);
#pragma unroll
    for (uint i = 0u; i < N; ++i) {
      uint bits = pairs[i / 2u] >> i % 2u * 16u;
      values[i] = v.format == F16 ? from_half(bits) : as_float(bits << 16u);
    }
  }
  return values;
}

FUNCTION float add_dot(float sum, const Eight& a, const Eight& b) {
#pragma unroll
  for (uint i = 0u; i < 8u; ++i) sum = sycl::fma(a[i], b[i], sum);
  return sum;
}

// A group of 32 weights, each of them scale * code + minimum. A side is 16 signed bytes.
struct Weights {
  uvec4 sides[2];
  float scales[2], minimums[2];
};

// A group of 32 values of a token, each of them step * code. `sum` is of the values.
struct Rounded {
  uvec4 sides[2];
  float step, sum;
};

FUNCTION Weights decoded(const Group& group, uint format) {
  Weights weights;
#pragma unroll
  for (uint k = 0u; k < 8u; ++k) weights.sides[k / 4u][k % 4u] = signed_codes(group, format, k);
  weights.scales[0] = group_scale(group, format, 0u);
  weights.scales[1] = group_scale(group, format, 1u);
  weights.minimums[0] = group_minimum(group, format, 0u);
  weights.minimums[1] = group_minimum(group, format, 1u);
  return weights;
}

FUNCTION int add_codes(int sum, uint a, uint b) { return sum + ferrule_packed_dot(a, b); }

// For a device with no packed dot product. The sums are small enough to be exact.
FUNCTION float add_codes(float sum, uint a, uint b) {
#pragma unroll
  for (uint i = 0u; i < 4u; ++i) sum = sycl::fma(signed_byte(a, i), signed_byte(b, i), sum);
  return sum;
}

// With `apart`, each side has a scale of its own.
template <class Sum>
FUNCTION float scaled_dot(const Weights& w, const Rounded& x, bool apart) {
  Sum first = 0;
#pragma unroll
  for (uint k = 0u; k < 4u; ++k) first = add_codes(first, w.sides[0][k], x.sides[0][k]);
  Sum second = apart ? 0 : first;
#pragma unroll
  for (uint k = 0u; k < 4u; ++k) second = add_codes(second, w.sides[1][k], x.sides[1][k]);
  float product = w.scales[1] * to_float(second);
  return apart ? sycl::fma(w.scales[0], to_float(first), product) : product;
}

template <class Sum>
FUNCTION float side_sum(const uvec4& side) {
  Sum sum = 0;
#pragma unroll
  for (uint k = 0u; k < 4u; ++k) sum = add_codes(sum, EACH_BYTE, side[k]);
  return to_float(sum);
}

FUNCTION float add_group(float sum, const Weights& w, const Rounded& x, uint format, bool packed) {
  bool apart = is_sided(format);
  float product = packed ? scaled_dot<int>(w, x, apart) : scaled_dot<float>(w, x, apart);
  if (apart && has_minimum(format)) {  // The second side's minimum is added to the whole, below.
    float first = packed ? side_sum<int>(x.sides[0]) : side_sum<float>(x.sides[0]);
    product = sycl::fma(w.minimums[0] - w.minimums[1], first, product);
  }
  sum = sycl::fma(product, x.step, sum);
  return has_minimum(format) ? sycl::fma(w.minimums[1], x.sum, sum) : sum;
}

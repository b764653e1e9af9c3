#include "format.h"

#include <stdexcept>

#include "blocks_codebook.h"
#include "blocks_grid.h"
#include "blocks_linear.h"
#include "float_product.h"
#include "int_product.h"
#include "kernel.h"

namespace ferrule {
namespace {

using Encode = decltype(Format::encode);

template <class F, Encode encode = nullptr>
constexpr Format kFloatFormat = {1,
                                 F::kBytes,
                                 decode_floats<F>,
                                 encode,
                                 FloatProduct<F>::interleave,
                                 FloatProduct<F>::extract,
                                 FloatProduct<F>::slab,
                                 FloatProduct<F>::token_bytes,
                                 FloatProduct<F>::prepare,
                                 FloatProduct<F>::copy,
                                 FloatProduct<F>::multiply,
                                 nullptr};

template <class F>
constexpr decltype(Format::set_grid) grid_setter() {
  if constexpr (requires { F::set_grid; }) return F::set_grid;
  return nullptr;
}

template <class F, Encode encode = nullptr>
constexpr Format kBlockFormat = {F::kValues,
                                 F::kBytes,
                                 Strip<F>::decode,
                                 encode,
                                 Strip<F>::interleave,
                                 Strip<F>::extract,
                                 Strip<F>::slab,
                                 rounded_token_bytes,
                                 IntProduct<F>::prepare,
                                 copy_rounded,
                                 IntProduct<F>::multiply,
                                 grid_setter<F>()};

}  // namespace

const Format& format_of(Type type) {
  // clang-format off
  switch (int(type)) {
    case 26: return kFloatFormat<F32, encode_floats<F32>>;  // I32: moved, never multiplied.
    case 0: return kFloatFormat<F32, encode_floats<F32>>;
    case 1: return kFloatFormat<F16, encode_floats<F16>>;
    case 30: return kFloatFormat<BF16>;
    case 8: return kBlockFormat<Q8_0, CachedQ8_0::encode>;
    case 2: return kBlockFormat<Q4_0, CachedQ4_0::encode>;
    case 3: return kBlockFormat<Q4_1>;
    case 6: return kBlockFormat<Q5_0>;
    case 7: return kBlockFormat<Q5_1>;
    case 10: return kBlockFormat<Q2_K>;
    case 11: return kBlockFormat<Q3_K>;
    case 12: return kBlockFormat<Q4_K>;
    case 13: return kBlockFormat<Q5_K>;
    case 14: return kBlockFormat<Q6_K>;
    case 20: return kBlockFormat<IQ4_NL>;
    case 23: return kBlockFormat<IQ4_XS>;
    case 21: return kBlockFormat<IQ3_S>;
    case 18: return kBlockFormat<IQ3_XXS>;
    case 22: return kBlockFormat<IQ2_S>;
    case 17: return kBlockFormat<IQ2_XS>;
    case 16: return kBlockFormat<IQ2_XXS>;
    case 19: return kBlockFormat<IQ1_S>;
    case 29: return kBlockFormat<IQ1_M>;
    case 34: return kBlockFormat<TQ1_0>;
    case 35: return kBlockFormat<TQ2_0>;
    case 39: return kBlockFormat<MXFP4>;
    case 40: return kBlockFormat<NVFP4>;
  }
  // clang-format on
  throw std::invalid_argument("unknown type");
}

// Gives the type in the attribute its grid, for as long as the library is loaded.
KERNEL(set_grid) {
  auto set = format_of(Type(call.attrs[0])).set_grid;
  if (!set) throw std::invalid_argument("the type has no grid");
  set({call.out[0].data, size_t(call.out[0].size()) * sizeof(int32_t)});
}

}  // namespace ferrule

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
#define BLOCKS(name)  \
  case Type::k##name: \
    return kBlockFormat<name>
  switch (type) {
    case Type::kI32:  // Moved as bits, never multiplied.
    case Type::kF32:
      return kFloatFormat<F32, encode_floats<F32>>;
    case Type::kF16:
      return kFloatFormat<F16, encode_floats<F16>>;
    case Type::kBF16:
      return kFloatFormat<BF16>;
    case Type::kQ8_0:
      return kBlockFormat<Q8_0, CachedQ8_0::encode>;
    case Type::kQ4_0:
      return kBlockFormat<Q4_0, CachedQ4_0::encode>;
      BLOCKS(Q4_1);
      BLOCKS(Q5_0);
      BLOCKS(Q5_1);
      BLOCKS(Q2_K);
      BLOCKS(Q3_K);
      BLOCKS(Q4_K);
      BLOCKS(Q5_K);
      BLOCKS(Q6_K);
      BLOCKS(IQ4_NL);
      BLOCKS(IQ4_XS);
      BLOCKS(IQ3_S);
      BLOCKS(IQ3_XXS);
      BLOCKS(IQ2_S);
      BLOCKS(IQ2_XS);
      BLOCKS(IQ2_XXS);
      BLOCKS(IQ1_S);
      BLOCKS(IQ1_M);
      BLOCKS(TQ1_0);
      BLOCKS(TQ2_0);
      BLOCKS(MXFP4);
      BLOCKS(NVFP4);
  }
  throw std::invalid_argument("unknown type");
}

// Gives the type in the attribute its grid, for as long as the library is loaded.
KERNEL(set_grid) {
  auto set = format_of(Type(call.attrs[0])).set_grid;
  if (!set) throw std::invalid_argument("the type has no grid");
  set({call.out[0].data, size_t(call.out[0].size()) * sizeof(int32_t)});
}

}  // namespace ferrule

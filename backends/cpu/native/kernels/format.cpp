#include "format.h"

#include <stdexcept>

#include "float_product.h"
#include "int_product.h"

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
                                 FloatProduct<F>::token_bytes,
                                 FloatProduct<F>::prepare,
                                 FloatProduct<F>::multiply};

template <class F, Encode encode = nullptr>
constexpr Format kBlockFormat = {F::kValues,
                                 F::kBytes,
                                 decode_blocks<F>,
                                 encode,
                                 Strip<F>::interleave,
                                 Strip<F>::extract,
                                 rounded_token_bytes,
                                 IntProduct<F>::prepare,
                                 IntProduct<F>::multiply};

}  // namespace

const Format& format_of(Type type) {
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
      return kBlockFormat<Q4_0>;
    case Type::kQ4_1:
      return kBlockFormat<Q4_1>;
    case Type::kQ5_0:
      return kBlockFormat<Q5_0>;
    case Type::kQ5_1:
      return kBlockFormat<Q5_1>;
    case Type::kQ4_K:
      return kBlockFormat<Q4_K>;
    case Type::kQ5_K:
      return kBlockFormat<Q5_K>;
    case Type::kQ6_K:
      return kBlockFormat<Q6_K>;
    case Type::kIQ4_NL:
      return kBlockFormat<IQ4_NL>;
  }
  throw std::invalid_argument("unknown type");
}

}  // namespace ferrule

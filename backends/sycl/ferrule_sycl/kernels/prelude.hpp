// What stands once at the top of the source, outside every kernel's namespace.
#include <sycl/sycl.hpp>

namespace syclx = sycl::ext::oneapi::experimental;

// dpctl cannot set SYCL's specialization constants. These are SPIR-V's own, which the host sets by
// rewriting their defaults. The device's compiler then folds them as it would any constant.
SYCL_EXTERNAL __attribute__((const, noconvergent)) int __spirv_SpecConstant(int id, int fallback);
#define SPECIALIZED(id) static_cast<unsigned>(__spirv_SpecConstant(id, 0))

// Of four signed bytes with four. SYCL has no way to say OpSDot, a GPU's DP4A, and the run-time
// compiler refuses its built-in. So the build puts that instruction in the place of each call.
extern "C" SYCL_EXTERNAL __attribute__((const, noconvergent)) int ferrule_packed_dot(int a, int b);

// The one size of sub-group that every Intel GPU has.
#define LANES 16u

#define INLINE __attribute__((always_inline))

// The host rewrites the size of the work group too.
#define PROPERTY(property) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((syclx::property))
#define ENTRY                                                                                  \
  extern "C" INLINE SYCL_EXTERNAL PROPERTY(nd_range_kernel<1>) PROPERTY(sub_group_size<LANES>) \
      PROPERTY(work_group_size<LANES>)

using uint = unsigned;
using In = const uint*;
using Out = uint*;
using Shared = uint*;
using Fault = unsigned long*;

// Unlike sycl::vec, it has x, y, z and w as members.
using uvec4 = uint __attribute__((ext_vector_type(4)));
using LocalMemory = syclx::work_group_memory<sycl::uint4[]>;

// kernelkit's C-like subset, in SYCL. It is read inside each kernel's namespace, so its names hide
// those of the C library. The types are in prelude.hpp.
#define FUNCTION INLINE inline
#define STRUCT(name) struct name
#define UNROLLED _Pragma("unroll")
#define to_float(x) static_cast<float>(x)
#define to_int(x) static_cast<int>(x)
#define to_uint(x) static_cast<uint>(x)

// `extents` is the first parameter of every entry, so this works only in a kernel's own body.
#define extent(dim) ((dim) == 0u ? 1u : extents[(dim) - 1u])

FUNCTION sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
FUNCTION uint thread_id() { return item().get_local_id(0); }
FUNCTION uint group_id() { return item().get_group(0); }

// Threads share nothing through global memory, and a fence on it is dear.
FUNCTION void sync() { item().barrier(sycl::access::fence_space::local_space); }

FUNCTION uint load(In words, uint at) { return words[at]; }
FUNCTION uvec4 load4(In words, uint at) { return reinterpret_cast<const uvec4*>(words)[at]; }
FUNCTION uint reload(Out words, uint at) { return words[at]; }
FUNCTION void store(Out words, uint at, uint word) { words[at] = word; }
FUNCTION void store_half(Out words, uint at, uint bits) {
  reinterpret_cast<unsigned short*>(words)[at] = bits;
}
FUNCTION void post(Shared board, uint at, uint word) { board[at] = word; }
FUNCTION uint peek(Shared board, uint at) { return board[at]; }

// One store, so that threads which report together cannot mix their numbers. It is never zero.
FUNCTION void report(Fault fault, uint index, uint bound) { *fault = (bound + 1ul) << 32 | index; }

FUNCTION float as_float(uint bits) { return sycl::bit_cast<float>(bits); }
FUNCTION uint as_uint(float value) { return sycl::bit_cast<uint>(value); }
FUNCTION float from_half(uint word) {
  return sycl::bit_cast<sycl::half>(static_cast<unsigned short>(word));
}
FUNCTION uint to_half(float value) { return sycl::bit_cast<unsigned short>(sycl::half(value)); }

FUNCTION float mad(float a, float b, float c) { return sycl::fma(a, b, c); }
FUNCTION float exp(float x) { return sycl::exp(x); }
FUNCTION float log(float x) { return sycl::log(x); }
FUNCTION float sqrt(float x) { return sycl::sqrt(x); }
FUNCTION float sin(float x) { return sycl::sin(x); }
FUNCTION float cos(float x) { return sycl::cos(x); }
FUNCTION float floor(float x) { return sycl::floor(x); }
FUNCTION float fabs(float x) { return sycl::fabs(x); }
FUNCTION float fmax(float a, float b) { return sycl::fmax(a, b); }

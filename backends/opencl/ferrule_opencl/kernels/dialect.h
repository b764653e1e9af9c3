// kernelkit's C-like subset, in OpenCL C 1.2. With SUBGROUPS, threads are numbered by sub-group,
// since a driver may deal them out to sub-groups in any order.
#pragma OPENCL FP_CONTRACT OFF  // Two forms of a kernel must round alike. Hot ones write mad out.

typedef uint Constant;
typedef uint4 uvec4;
typedef const __global uint* In;
typedef __global uint* Out;
typedef __local uint* Shared;
typedef volatile __global uint* Fault;

#define FUNCTION static inline __attribute__((always_inline))
#define STRUCT(name)        \
  typedef struct name name; \
  struct name
#define UNROLLED _Pragma("unroll")
#define to_float(x) ((float)(x))
#define to_int(x) ((int)(x))
#define to_uint(x) ((uint)(x))
#define sync() barrier(CLK_LOCAL_MEM_FENCE)

// `extents` is the first parameter of every entry, so this works only in a kernel's own body.
#define extent(dim) ((dim) == 0u ? 1u : extents[(dim) - 1u])

#if SUBGROUPS
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
FUNCTION uint thread_id() {
  return get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id();
}
#else
FUNCTION uint thread_id() { return get_local_id(0); }
#endif
FUNCTION uint group_id() { return get_group_id(0); }

FUNCTION uint load(In words, uint at) { return words[at]; }
FUNCTION uvec4 load4(In words, uint at) { return ((const __global uvec4*)words)[at]; }
FUNCTION uint reload(Out words, uint at) { return words[at]; }
FUNCTION void store(Out words, uint at, uint word) { words[at] = word; }
FUNCTION void store_half(Out words, uint at, uint bits) { ((__global ushort*)words)[at] = bits; }
FUNCTION void post(Shared board, uint at, uint word) { board[at] = word; }
FUNCTION uint peek(Shared board, uint at) { return board[at]; }

// Only the first thread to report gives its numbers.
FUNCTION void report(Fault fault, uint index, uint bound) {
  if (atomic_cmpxchg(fault + 1, 0u, bound + 1u) == 0u) fault[0] = index;
}

// These need no extension, and keep the subnormal halves that scales often are.
FUNCTION float from_half(uint bits) {
  ushort stored = bits;
  return vload_half(0, (const __private half*)&stored);
}

FUNCTION uint to_half(float value) {
  ushort stored;
  vstore_half_rte(value, 0, (__private half*)&stored);
  return stored;
}

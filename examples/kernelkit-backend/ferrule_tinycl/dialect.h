// kernelkit's dialect in OpenCL C 1.2, which has uint, as_float, as_uint and the mathematics.
#pragma OPENCL FP_CONTRACT OFF

typedef uint Constant;
typedef uint4 uvec4;
typedef const __global uint* In;
typedef __global uint* Out;
typedef __global uint* Fault;
typedef __local uint* Shared;

#define FUNCTION static inline __attribute__((always_inline))
#define STRUCT(name)        \
  typedef struct name name; \
  struct name
#define UNROLLED _Pragma("unroll")

#define thread_id() ((uint)get_local_id(0))
#define group_id() ((uint)get_group_id(0))
#define sync() barrier(CLK_LOCAL_MEM_FENCE)
#define extent(i) ((i) == 0u ? 1u : _table[(i) - 1u])

#define to_float(x) ((float)(x))
#define to_int(x) ((int)(x))
#define to_uint(x) ((uint)(x))

FUNCTION uint load(In words, uint i) { return words[i]; }
FUNCTION uvec4 load4(In words, uint i) { return ((const __global uvec4*)words)[i]; }
FUNCTION uint reload(Out words, uint i) { return words[i]; }
FUNCTION void store(Out words, uint i, uint word) { words[i] = word; }
FUNCTION void store_half(Out words, uint i, uint bits) { ((__global ushort*)words)[i] = bits; }
FUNCTION void post(Shared words, uint i, uint word) { words[i] = word; }
FUNCTION uint peek(Shared words, uint i) { return words[i]; }

// The first thread to raise the flag gives its numbers.
FUNCTION void report(Fault fault, uint index, uint bound) {
  if (atomic_xchg(fault, 1u) == 0u) vstore2((uint2)(index, bound), 0, fault + 1);
}

FUNCTION float from_half(uint bits) {
  ushort stored = bits;
  return vload_half(0, (const __private half*)&stored);
}

FUNCTION uint to_half(float value) {
  ushort stored;
  vstore_half_rte(value, 0, (__private half*)&stored);
  return stored;
}

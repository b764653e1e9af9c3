// kernelkit's C-like subset, in CUDA C++. It is read inside a namespace that defines THREADS, so
// its names hide those of the C library. `from_half` and `to_half` are in ptx.cuh.
typedef unsigned uint;
typedef uint Constant;
typedef uint4 uvec4;
typedef const uint* In;
typedef uint* Out;
typedef uint* Shared;
typedef volatile unsigned long long* Fault;

#define FUNCTION __device__ __forceinline__
#define STRUCT(name) struct name
#define UNROLLED _Pragma("unroll")
#define to_float(x) ((float)(x))
#define to_int(x) ((int)(x))
#define to_uint(x) ((uint)(x))

// `extents` is the first parameter of every entry, so this works only in a kernel's own body.
#define extent(dim) ((dim) == 0u ? 1u : extents[(dim) - 1u])

FUNCTION uint thread_id() { return threadIdx.x; }
FUNCTION uint group_id() { return blockIdx.x; }
FUNCTION void sync() { __syncthreads(); }

// No kernel writes what it reads as an In, so loads may be cached and moved ahead of stores.
FUNCTION uint load(In words, uint at) { return __ldg(words + at); }
FUNCTION uvec4 load4(In words, uint at) { return __ldg((const uvec4*)words + at); }
FUNCTION uint reload(Out words, uint at) { return words[at]; }
FUNCTION void store(Out words, uint at, uint word) { words[at] = word; }
FUNCTION void store_half(Out words, uint at, uint bits) {
  ((unsigned short*)words)[at] = (unsigned short)bits;
}
FUNCTION void post(Shared board, uint at, uint word) { board[at] = word; }
FUNCTION uint peek(Shared board, uint at) { return board[at]; }

// One store, so that threads which report together cannot mix their numbers. It is never zero.
FUNCTION void report(Fault fault, uint index, uint bound) { *fault = (bound + 1ull) << 32 | index; }

FUNCTION float as_float(uint bits) { return __uint_as_float(bits); }
FUNCTION uint as_uint(float value) { return __float_as_uint(value); }

FUNCTION float mad(float a, float b, float c) { return fmaf(a, b, c); }
FUNCTION float exp(float x) { return expf(x); }
FUNCTION float log(float x) { return logf(x); }
FUNCTION float sqrt(float x) { return sqrtf(x); }
FUNCTION float sin(float x) { return sinf(x); }
FUNCTION float cos(float x) { return cosf(x); }
FUNCTION float floor(float x) { return floorf(x); }
FUNCTION float fabs(float x) { return fabsf(x); }
FUNCTION float fmax(float a, float b) { return fmaxf(a, b); }

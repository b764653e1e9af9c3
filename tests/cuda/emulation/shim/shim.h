// CUDA C++'s keywords, types and built-in functions, for a host compiler.
#pragma once

#include "fibers.h"

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)  // The driver reads them from the PTX.
#define __align__(n) __attribute__((aligned(n)))

// Blocks run one at a time. The build puts START_SHARED after each declaration.
#define __shared__ static
#define START_SHARED(name)                                                       \
  if (static unsigned long serial; serial != emulation::position.block_serial) { \
    serial = emulation::position.block_serial;                                   \
    emulation::share((void*)&name, sizeof name);                                 \
  }

#define threadIdx (emulation::position.thread)
#define blockIdx (emulation::position.block)
#define blockDim (emulation::position.block_size)
#define gridDim (emulation::position.grid_size)

#define VECTORS(name, T)                                     \
  struct alignas(8) name##2 { T x, y; };                     \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(uint, unsigned)
VECTORS(int, int)
VECTORS(float, float)
#undef VECTORS

#define UNARY(name)                                                \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return name##f(x); }
UNARY(exp)
UNARY(exp2)
UNARY(log)
UNARY(log2)
UNARY(sqrt)
UNARY(sin)
UNARY(cos)
UNARY(tanh)
UNARY(floor)
UNARY(ceil)
UNARY(rint)
UNARY(round)
UNARY(trunc)
UNARY(fabs)
#undef UNARY

inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmax(float a, float b) { return fmaxf(a, b); }
inline float fmin(float a, float b) { return fminf(a, b); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float copysignf(float a, float b) { return __builtin_copysignf(a, b); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline bool isnan(float x) { return x != x; }

inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
#define EXTREMES(T, A, B)                                \
  inline T max(A a, B b) { return T(a) > T(b) ? a : b; } \
  inline T min(A a, B b) { return T(a) < T(b) ? a : b; }
EXTREMES(int, int, int)
EXTREMES(unsigned, unsigned, unsigned)
EXTREMES(unsigned, int, unsigned)
EXTREMES(unsigned, unsigned, int)
#undef EXTREMES

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// A GPU's conversions saturate, and take NaN to 0.
inline int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(x);
}
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline unsigned __float2uint_rz(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(x) : 0; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }

// Unlike the instruction prmt, this reads only three bits of each selector.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned long bytes = (unsigned long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
T __ldcg(const T* from) {
  return *from;
}

inline void __threadfence() {}

// A fiber gives way only at a barrier or a collective, so plain updates are atomic.
#define ATOMIC(name, T, updated)  \
  inline T name(T* at, T value) { \
    T old = *at;                  \
    *at = updated;                \
    return old;                   \
  }
ATOMIC(atomicAdd, int, old + value)
ATOMIC(atomicAdd, unsigned, old + value)
ATOMIC(atomicAdd, float, old + value)
ATOMIC(atomicMax, int, max(old, value))
ATOMIC(atomicMax, unsigned, max(old, value))
ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
ATOMIC(atomicExch, unsigned, value)
#undef ATOMIC

inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  return atomicExch(at, *at == expected ? value : *at);
}

inline void __syncthreads(int line = __builtin_LINE()) { emulation::meet_block(line, false); }

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulation::meet_block(line, vote != 0);
}

namespace emulation {

inline void require_full(unsigned mask) {
  if (mask != ~0u) fail(Fault::LAUNCH_FAILED, "the partial mask %#x is not emulated", mask);
}

struct Shuffle {
  unsigned value, source, result;

  static void execute(void* const* operands) {
    for (unsigned lane = 0; lane < WARP; ++lane) {
      if (auto* own = static_cast<Shuffle*>(operands[lane])) {
        auto* other = static_cast<Shuffle*>(operands[own->source]);
        own->result = other ? other->value : GARBAGE;
      }
    }
  }
};

template <class T>
T shuffle(unsigned mask, T value, unsigned source, int line) {
  static constexpr Collective collective{"a shuffle", false, Shuffle::execute};
  require_full(mask);
  Shuffle operands{__builtin_bit_cast(unsigned, value), source, 0};
  meet_warp(line, collective, &operands);
  return __builtin_bit_cast(T, operands.result);
}

template <class T>
T unpack(unsigned long argument) {
  T value;
  __builtin_memcpy(&value, &argument, sizeof value);
  return value;
}

template <unsigned... at>
struct Places {};

template <auto kernel, class... T, unsigned... at>
Entry make_entry(void (*)(T...), Places<at...>) {
  static constexpr char sizes[] = {char('0' + sizeof(T))..., 0};
  return {[](const unsigned long* arguments) { kernel(unpack<T>(arguments[at])...); }, sizes};
}

template <auto kernel, class... T>
Entry make_entry(void (*)(T...)) {
  return make_entry<kernel>(kernel, Places<__integer_pack(sizeof...(T))...>());
}

}  // namespace emulation

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  static constexpr emulation::Collective collective{"__syncwarp", false, [](void* const*) {}};
  emulation::require_full(mask);
  emulation::meet_warp(line, collective, &mask);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
  unsigned first = threadIdx.x % 32 & ~(width - 1);
  return emulation::shuffle(mask, value, first + (source & (width - 1)), line);
}

// A lane may read from an earlier group of `width` lanes, but gets its own value from a later one.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, int line = __builtin_LINE()) {
  unsigned lane = threadIdx.x % 32, source = lane ^ (flip & 31);
  return emulation::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source, line);
}

#define EXPORT_KERNEL(name, qualified)                                                    \
  extern "C" __attribute__((visibility("default"))) const emulation::Entry entry_##name = \
      emulation::make_entry<qualified>(qualified);

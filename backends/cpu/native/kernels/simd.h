// The vector layer that every kernel is written over, once.
//
// Arithmetic is the compiler's vector extension. A tier's header adds its width (`kLanes`), its
// register tiles, the conversions that need particular instructions, and `Dot`, the exact integer
// dot product of 4 bytes in each lane.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define TILE __attribute__((noinline, flatten))
#define UNROLL _Pragma("GCC unroll 32")

namespace ferrule {

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Locality is 3 for the L1 cache, and 2 for the L2.
template <int Locality, bool Write = false>
INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, Write, Locality);
  asm volatile("");  // Or GCC drops a function or a loop that does nothing else.
}

using Quad = float __attribute__((vector_size(16)));

}  // namespace ferrule

#include FERRULE_TIER

namespace ferrule {

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value + Ints{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Ints shift_right(Ints values, int bits) { return Ints(Unsigned(values) >> bits); }

// A row's tail goes through the same vector code as the rest, so it rounds the same way.
INLINE Floats load_some(const float* from, uint64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats values{};
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

INLINE void store_some(float* to, Floats values, uint64_t count) {
  if (count >= kLanes) return store(to, values);
  std::memcpy(to, &values, count * sizeof(float));
}

// Calls body(index, lanes that count) for each vector of a row. Only the tail tests its length.
template <class Body>
INLINE void each_vector(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(at, kLanes);
  if (at < width) body(at, width - at);
}

INLINE uint16_t float_to_half(float value) {
  uint16_t halves[kLanes];
  store_f16(halves, splat(value));
  return halves[0];
}

// Reduces lanes that are a multiple of 4 apart, leaving 4.
template <class Vector, class Combine>
INLINE auto fold(Vector values, Combine combine) {
  typedef std::remove_cvref_t<decltype(values[0])> Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &values, sizeof values);
  UNROLL for (int i = 1; i < kLanes / 4; ++i) parts[0] = combine(parts[0], parts[i]);
  return parts[0];
}

template <class Vector, class Combine>
INLINE auto reduce(Vector values, Combine combine) {
  auto four = fold(values, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

constexpr auto kPlus = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 12582912.f;
INLINE Ints round_to_ints(Floats values) { return Ints(values + kRounder) - Ints(splat(kRounder)); }

// e^x = 2^n * e^r with |r| <= ln(2) / 2, to about 2e-7. It is exactly 1 at 0, 0 below -87, and
// stops growing at 88.
INLINE Floats exp(Floats x) {
  Floats clamped = x > 88.f ? splat(88.f) : x;
  Ints n = round_to_ints(clamped * 1.44269504f);
  Floats r = fma(to_floats(n), splat(-0.693359375f), clamped);  // ln 2, in two parts.
  r = fma(to_floats(n), splat(2.12194440e-4f), r);
  Floats series = splat(1.f / 720);
  UNROLL for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = fma(series, r, splat(term));
  }
  return x < -87.f ? Floats{} : series * Floats((n + 127) << 23);
}

// Calls `function` with each of 0 to Count - 1. Unlike a loop, this is unrolled early enough for
// the compiler to keep an array of accumulators in registers. The caller must be a TILE.
template <int Count, class Function>
inline void repeat(Function function) {
  if constexpr (Count > 0) {
    repeat<Count - 1>(function);
    function(std::integral_constant<int, Count - 1>());
  }
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

// Half of a step of `transpose`, for two rows that are `Apart`. Side 0 is the new first row.
template <int Apart, int Side, int... Lane>
INLINE Floats exchange(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(
      a, b,
      (Apart < 4 ? Lane % 2 * kLanes + Lane / 4 * 4 + 2 * Side + Lane % 4 / 2
                 : (Lane & Apart ? kLanes : 0) + (Lane & ~Apart) + Side * Apart)...);
}

// Exchanges rows and lanes: first within each 4 lanes, which is cheapest, then among those fours.
// The caller must be a TILE.
inline void transpose(Floats (&rows)[kLanes]) {
  repeat<std::countr_zero(unsigned{kLanes})>([&](auto stage) {
    repeat<kLanes / 2>([&](int pair) {
      constexpr int kStage = decltype(stage)::value,
                    kApart = kStage < 2 ? 2 >> kStage : 1 << kStage;
      int row = pair / kApart * 2 * kApart + pair % kApart;
      Floats a = rows[row], b = rows[row + kApart];
      rows[row] = exchange<kApart, 0>(a, b, kEachLane);
      rows[row + kApart] = exchange<kApart, 1>(a, b, kEachLane);
    });
  });
}

// Calls `function` with `count`, which is 1 to `Most`, as a compile-time constant.
template <int Most, class Function>
INLINE void with_constant(int64_t count, Function function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, function);
  }
  function(std::integral_constant<int, Most>());
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// A minimax fit of 2^r, for |r| <= 1 / 2.
INLINE Floats exp2_near_zero(Floats r) {
  Floats series = splat(1.32647273e-3f);
  UNROLL for (float term : {9.67151305e-3f, 5.55073375e-2f, 0.240222421f, 0.693146978f, 1.f}) {
    series = fma(series, r, splat(term));
  }
  return series;
}

}  // namespace ferrule

// Takes the place of the backend's ptx.cuh. Each instruction is written from the PTX manual, under
// "Matrix Fragments for mma" and "ldmatrix", and not from the kernels that it is there to check.
#pragma once

#include "shim.h"

// The sanitizers are for kernels, and would only slow down what stands for the hardware. A function
// with them is inlined into one without only by force.
#define UNCHECKED __attribute__((no_sanitize("undefined")))
#define INLINE __attribute__((always_inline))

namespace emulation {

// Where element i of a lane's fragment is in its matrix. The manual calls lane / 4 the groupID,
// and lane % 4 the threadID_in_group.
struct Place {
  unsigned row, column;
};

struct Bytes16 {
  using Element = signed char;
  using Sum = int;
  static constexpr const char* NAME = "mma.m16n8k16.s8";
  static constexpr unsigned K = 16;
  INLINE static Place a(unsigned group, unsigned member, unsigned i) {
    return {i < 4 ? group : group + 8, member * 4 + (i & 3)};
  }
  INLINE static Place b(unsigned group, unsigned member, unsigned i) {
    return {member * 4 + i, group};
  }
};

struct Bytes32 {
  using Element = signed char;
  using Sum = int;
  static constexpr const char* NAME = "mma.m16n8k32.s8";
  static constexpr unsigned K = 32;
  INLINE static Place a(unsigned group, unsigned member, unsigned i) {
    return {i < 4 || (8 <= i && i < 12) ? group : group + 8,
            member * 4 + (i & 3) + (i < 8 ? 0 : 16)};
  }
  INLINE static Place b(unsigned group, unsigned member, unsigned i) {
    return {member * 4 + (i & 3) + (i < 4 ? 0 : 16), group};
  }
};

struct Halves16 {
  using Element = _Float16;
  using Sum = float;
  static constexpr const char* NAME = "mma.m16n8k16.f16";
  static constexpr unsigned K = 16;
  INLINE static Place a(unsigned group, unsigned member, unsigned i) {
    return {i < 2 || (4 <= i && i < 6) ? group : group + 8, member * 2 + (i & 1) + (i < 4 ? 0 : 8)};
  }
  INLINE static Place b(unsigned group, unsigned member, unsigned i) {
    return {member * 2 + (i & 1) + (i < 2 ? 0 : 8), group};
  }
};

template <class Shape>
struct Multiply {
  using Element = Shape::Element;
  using Sum = Shape::Sum;
  static constexpr unsigned K = Shape::K;

  unsigned a[4], b[2];
  Sum* c;

  UNCHECKED static void execute(void* const* operands) {
    typedef Sum Row __attribute__((vector_size(32)));
    Sum left[16][K];
    Row right[K], product[16] = {};
    for (unsigned lane = 0; lane < WARP; ++lane) {
      auto& own = *static_cast<Multiply*>(operands[lane]);
#pragma GCC unroll 16
      for (unsigned i = 0; i < 16 * K / WARP; ++i) {
        Place at = Shape::a(lane / 4, lane % 4, i);
        left[at.row][at.column] = reinterpret_cast<Element*>(own.a)[i];
      }
#pragma GCC unroll 8
      for (unsigned i = 0; i < K * 8 / WARP; ++i) {
        Place at = Shape::b(lane / 4, lane % 4, i);
        right[at.row][at.column] = reinterpret_cast<Element*>(own.b)[i];
      }
    }
    for (unsigned row = 0; row < 16; ++row) {
#pragma GCC unroll 32
      for (unsigned k = 0; k < K; ++k) product[row] += left[row][k] * right[k];
    }
    for (unsigned lane = 0; lane < WARP; ++lane) {
      Sum* c = static_cast<Multiply*>(operands[lane])->c;
#pragma GCC unroll 4
      for (unsigned i = 0; i < 4; ++i) {
        c[i] += product[i < 2 ? lane / 4 : lane / 4 + 8][lane % 4 * 2 + (i & 1)];
      }
    }
  }

  void issue(int line) {
    static constexpr Collective collective{Shape::NAME, true, execute};
    meet_warp(line, collective, this);
  }
};

// Lanes 8m to 8m + 7 name the rows of matrix m. Four neighbouring lanes then hold a row of it in
// their register m, two elements each, or a column if it is transposed.
template <bool transposed>
struct LoadMatrices {
  const unsigned short* row;
  unsigned* to;

  UNCHECKED static void execute(void* const* operands) {
    const unsigned short* rows[4][8];
    for (unsigned lane = 0; lane < WARP; ++lane) {
      rows[lane / 8][lane % 8] = static_cast<LoadMatrices*>(operands[lane])->row;
    }
    for (unsigned lane = 0; lane < WARP; ++lane) {
      unsigned *to = static_cast<LoadMatrices*>(operands[lane])->to, group = lane / 4,
               first = lane % 4 * 2;
#pragma GCC unroll 4
      for (unsigned m = 0; m < 4; ++m) {
        unsigned low = transposed ? rows[m][first][group] : rows[m][group][first];
        unsigned high = transposed ? rows[m][first + 1][group] : rows[m][group][first + 1];
        to[m] = low | high << 16;
      }
    }
  }

  __attribute__((noinline)) void issue(int line) {
    static constexpr Collective collective{"ldmatrix", true, execute};
    if ((unsigned long)row % 16) {
      fail(Fault::MISALIGNED_ADDRESS, "ldmatrix on line %d has a misaligned row", line);
    }
    if (!is_shared(row, 16)) {
      fail(Fault::ILLEGAL_ADDRESS, "ldmatrix on line %d has a row outside shared memory", line);
    }
    meet_warp(line, collective, this);
  }
};

typedef int Words __attribute__((vector_size(16)));
typedef short Shorts __attribute__((vector_size(16)));
typedef char Bytes __attribute__((vector_size(16)));

inline Bytes as_bytes(unsigned word) { return Bytes(Words{int(word)}); }

inline int dot(Shorts a, unsigned b, int sum) {
  Words pairs = __builtin_ia32_pmaddwd128(a, __builtin_ia32_pmovsxbw128(as_bytes(b)));
  return sum + pairs[0] + pairs[1];
}

}  // namespace emulation

#undef UNCHECKED
#undef INLINE

inline float from_half(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }

inline unsigned to_half(float value) {
  return value != value ? 0x7fff : __builtin_bit_cast(unsigned short, _Float16(value));
}

inline int dot_unsigned(unsigned a, unsigned b, int sum) {
  return emulation::dot(__builtin_ia32_pmovzxbw128(emulation::as_bytes(a)), b, sum);
}

inline int dot_signed(unsigned a, unsigned b, int sum) {
  return emulation::dot(__builtin_ia32_pmovsxbw128(emulation::as_bytes(a)), b, sum);
}

inline void load_matrices(unsigned (&to)[4], const uint4* row, int line = __builtin_LINE()) {
  emulation::LoadMatrices<false>{(const unsigned short*)row, to}.issue(line);
}

inline void load_matrices_transposed(unsigned (&to)[4], const uint4* row,
                                     int line = __builtin_LINE()) {
  emulation::LoadMatrices<true>{(const unsigned short*)row, to}.issue(line);
}

inline void multiply_bytes_16(int (&c)[4], unsigned a0, unsigned a1, unsigned b,
                              int line = __builtin_LINE()) {
  emulation::Multiply<emulation::Bytes16>{{a0, a1}, {b}, c}.issue(line);
}

inline void multiply_bytes_32(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                              int line = __builtin_LINE()) {
  emulation::Multiply<emulation::Bytes32>{{a[0], a[1], a[2], a[3]}, {b0, b1}, c}.issue(line);
}

inline void multiply_halves(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                            int line = __builtin_LINE()) {
  emulation::Multiply<emulation::Halves16>{{a[0], a[1], a[2], a[3]}, {b0, b1}, c}.issue(line);
}

// Products with F32, F16 and BF16 weights. A strip is [column][row], and each output is one chain
// of multiply-adds in column order, in decode and in prefill alike.
#pragma once

#include "format.h"
#include "plain.h"

namespace ferrule {

template <class F>
class FloatProduct {
  static constexpr int kChunk = 128;  // In columns.
  static constexpr int kColumnBytes = kLanes * F::kBytes;
  static_assert(kChunk * kPanelRows * sizeof(float) <= kUnpackedBytes);

  static INLINE float* chunk_of(const Activations& x, int64_t column, int64_t token) {
    return reinterpret_cast<float*>(x.data) + (column / kChunk * x.tokens + token) * kChunk;
  }

  // `w` and `sums` point at the tile's first row. Decode is the tile of one token and all rows.
  template <class Weights, int Vectors, int Tokens>
  static TILE void tile(Strips w, int columns, const float* x, float* sums) {
    Floats running[Tokens][Vectors];
    auto each = [](auto body) {
      repeat<Tokens>([&](auto t) { repeat<Vectors>([&](auto v) { body(t, v); }); });
    };
    each([&](auto t, auto v) { running[t][v] = load<Floats>(sums + t * kPanelRows + v * kLanes); });
    // In 64 bits: an int may wrap here, so each address would cost two more instructions.
    int64_t column = 0;
    do {
      // The next tile's tokens follow these, and a block of them outgrows the L2 cache.
      if constexpr (Tokens == kFloatTokens) prefetch<3>(x + Tokens * (kChunk + column));
      each([&](auto t, auto v) {
        running[t][v] = fma(Weights::vector(w[v], column * kLanes), splat(x[t * kChunk + column]),
                            running[t][v]);
      });
    } while (++column < columns);
    each([&](auto t, auto v) { store(sums + t * kPanelRows + v * kLanes, running[t][v]); });
  }

 public:
  static void interleave(const uint8_t* rows, int count, int64_t columns, uint8_t* strip) {
    for (int64_t column = 0; column < columns; ++column, strip += kColumnBytes) {
      for (int lane = 0; lane < count; ++lane)
        std::memcpy(strip + lane * F::kBytes, rows + (lane * columns + column) * F::kBytes,
                    F::kBytes);
    }
  }

  static void extract(uint8_t* strip, int lane, int64_t columns, float* values) {
    for (int64_t column = 0; column < columns; ++column)
      values[column] = F::vector(strip, column * kLanes)[lane];
  }

  static void slab(uint8_t* strip, int64_t first, int count, Floats* columns) {
    for (int i = 0; i < 32; ++i)
      columns[i] = i < count ? F::vector(strip, (first + i) * kLanes) : Floats{};
  }

  static int64_t token_bytes(int64_t columns) { return round_up(columns, kChunk) * sizeof(float); }

  static void prepare(const float* row, int64_t token, const Activations& into) {
    for (int64_t column = 0; column < into.columns; column += kChunk)
      std::copy_n(row + column, std::min<int64_t>(kChunk, into.columns - column),
                  chunk_of(into, column, token));
  }

  static void copy(const Activations& x, int64_t from, int64_t to) {
    for (int64_t column = 0; column < x.columns; column += kChunk)
      std::copy_n(chunk_of(x, column, from), kChunk, chunk_of(x, column, to));
  }

  static void multiply(Strips panel, const Activations& x, int64_t first, int64_t count,
                       float* sums, uint8_t* scratch) {
    Strips unpacked{scratch, kChunk * sizeof(Floats)};
    for (int64_t column = 0; column < x.columns; column += kChunk) {
      int columns = std::min<int64_t>(kChunk, x.columns - column);
      Strips w = panel.after(column * kColumnBytes);
      if (count == 1) {
        tile<F, kPanelVectors, 1>(w, columns, chunk_of(x, column, first), sums);
        continue;
      }
      for (int v = 0; v < kPanelVectors; ++v)
        decode_floats<F>(w[v], columns * kLanes, reinterpret_cast<float*>(unpacked[v]));
      for (int64_t t = 0; t < count; t += kFloatTokens) {
        with_constant<kFloatTokens>(count - t, [&](auto tokens) {
          for (int v = 0; v < kPanelVectors; v += 2)
            tile<F32, 2, tokens>({unpacked[v], unpacked.stride}, columns,
                                 chunk_of(x, column, first + t),
                                 sums + t * kPanelRows + v * kLanes);
        });
      }
    }
  }
};

}  // namespace ferrule

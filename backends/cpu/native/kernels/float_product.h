// Products with F32, F16 and BF16 weights. A panel is [column][32 rows], and each output is one
// chain of multiply-adds in column order, in decode and in prefill alike.
#pragma once

#include "format.h"
#include "plain.h"

namespace ferrule {

template <class F>
class FloatProduct {
  static constexpr int kChunk = 128;  // In columns.
  static constexpr int kColumnBytes = kPanelRows * F::kBytes;
  static_assert(kChunk * kPanelRows * sizeof(float) <= kUnpackedBytes);

  static INLINE float* chunk_of(const Activations& x, int64_t column, int64_t token) {
    return reinterpret_cast<float*>(x.data) + (column / kChunk * x.tokens + token) * kChunk;
  }

  // `w` and `sums` point at the tile's first row. Decode is the tile of one token and all rows.
  template <class Weights, int Vectors, int Tokens>
  static void tile(const uint8_t* w, int columns, const float* x, float* sums) {
    Floats running[Tokens][Vectors];
    UNROLL for (int i = 0; i < Tokens * Vectors; ++i) {
      running[i / Vectors][i % Vectors] =
          load<Floats>(sums + i / Vectors * kPanelRows + i % Vectors * kLanes);
    }
    for (int column = 0; column < columns; ++column, w += kPanelRows * Weights::kBytes) {
      if constexpr (Tokens == 1) prefetch_ahead<kColumnBytes>(w);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          running[t][v] =
              fma(Weights::vector(w, v * kLanes), splat(x[t * kChunk + column]), running[t][v]);
        }
      }
    }
    UNROLL for (int i = 0; i < Tokens * Vectors; ++i) {
      store(sums + i / Vectors * kPanelRows + i % Vectors * kLanes,
            running[i / Vectors][i % Vectors]);
    }
  }

 public:
  static void pack(const uint8_t* rows, int count, int64_t columns, uint8_t* panel) {
    if (count < kPanelRows) std::memset(panel, 0, columns * kColumnBytes);
    for (int64_t first = 0; first < columns; first += kChunk) {
      for (int row = 0; row < count; ++row) {
        for (int64_t column = first; column < std::min(first + kChunk, columns); ++column)
          std::memcpy(panel + column * kColumnBytes + row * F::kBytes,
                      rows + (row * columns + column) * F::kBytes, F::kBytes);
      }
    }
  }

  static void extract(const uint8_t* panel, int row, int64_t columns, float* values) {
    for (int64_t column = 0; column < columns; ++column)
      values[column] = F::vector(panel + column * kColumnBytes, row - row % kLanes)[row % kLanes];
  }

  static int64_t token_bytes(int64_t columns) { return round_up(columns, kChunk) * sizeof(float); }

  static void prepare(const float* row, int64_t token, const Activations& into) {
    for (int64_t column = 0; column < into.columns; column += kChunk)
      std::copy_n(row + column, std::min<int64_t>(kChunk, into.columns - column),
                  chunk_of(into, column, token));
  }

  static void multiply(const uint8_t* panel, const Activations& x, int64_t first, int64_t count,
                       float* sums, uint8_t* unpacked) {
    for (int64_t column = 0; column < x.columns; column += kChunk) {
      int columns = std::min<int64_t>(kChunk, x.columns - column);
      const uint8_t* w = panel + column * kColumnBytes;
      if (count == 1) {
        tile<F, kPanelVectors, 1>(w, columns, chunk_of(x, column, first), sums);
        continue;
      }
      decode_floats<F>(w, columns * kPanelRows, reinterpret_cast<float*>(unpacked));
      for (int64_t t = 0; t < count; t += kFloatTokens) {
        with_constant<kFloatTokens>(count - t, [&](auto tokens) {
          for (int row = 0; row < kPanelRows; row += 2 * kLanes)
            tile<F32, 2, tokens>(unpacked + row * sizeof(float), columns,
                                 chunk_of(x, column, first + t), sums + t * kPanelRows + row);
        });
      }
    }
  }
};

}  // namespace ferrule

// Products of small dense matrices of floats, for span attention and the backward pass. Each
// result is one chain of multiply-adds, in order.
#pragma once

#include "simd.h"

namespace ferrule {

constexpr int kBand = 2 * kLanes;  // The columns of a register tile.

// A left operand. Its values are broadcast one by one, so it can lie any way round.
struct Strided {
  const float* data;
  int64_t row, column;

  Strided at(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
  Strided flipped() const { return {data, column, row}; }
};

// A right operand, as [band][row][kBand]. Columns past its end are zeros.
struct Banded {
  float* data;
  int64_t rows;

  static int64_t floats(int64_t rows, int64_t columns) { return rows * round_up(columns, kBand); }
  float* at(int64_t i, int64_t j) const {
    return data + (j / kBand * rows + i) * kBand + j % kBand;
  }
  Banded from(int64_t i, int64_t j) const { return {at(i, j), rows}; }  // `j` starts a band.

  void fill(Strided values, int64_t count, int64_t columns) const {
    for (int64_t j = 0; j < columns; j += kBand) {
      int64_t lanes = std::min<int64_t>(kBand, columns - j);
      for (int64_t i = 0; i < count; ++i) {
        const float* source = values.at(i, j).data;
        if (lanes == kBand && values.column == 1) {
          std::memcpy(at(i, j), source, kBand * sizeof(float));
        } else {
          for (int lane = 0; lane < kBand; ++lane)
            at(i, j)[lane] = lane < lanes ? source[lane * values.column] : 0;
        }
      }
    }
  }
};

struct Dense {
  float* data;
  int64_t stride;

  float* at(int64_t i, int64_t j = 0) const { return data + i * stride + j; }
  Dense from(int64_t i, int64_t j = 0) const { return {at(i, j), stride}; }
  Strided read() const { return {data, stride, 1}; }
};

// The caller must be a TILE.
template <int Rows>
inline void band_tile(Strided a, const float* b, int64_t depth, Dense c, bool adds) {
  Floats sums[Rows][2] = {};
  auto each = [&](auto body) {
    repeat<Rows>([&](auto i) { repeat<2>([&](auto v) { body(i, v); }); });
  };
  if (adds) each([&](auto i, auto v) { sums[i][v] = load<Floats>(c.at(i, v * kLanes)); });
  for (const float* end = b + depth * kBand; b < end; b += kBand, a.data += a.column) {
    each([&](auto i, auto v) {
      sums[i][v] = fma(load<Floats>(b + v * kLanes), splat(a.data[i * a.row]), sums[i][v]);
    });
  }
  each([&](auto i, auto v) { store(c.at(i, v * kLanes), sums[i][v]); });
}

template <int Rows>
TILE void dense_tile(Strided a, const float* b, int64_t depth, Dense c, bool adds) {
  band_tile<Rows>(a, b, depth, c, adds);
}

// c[rows][columns] becomes a b, or if it `adds`, gains that.
inline void multiply_dense(Strided a, Banded b, Dense c, int64_t rows, int64_t columns,
                           int64_t depth, bool adds = false) {
  constexpr int64_t kDepth = 16384 / sizeof(float) / kBand;  // So much of a band stays in L1.
  for (int64_t k = 0; k == 0 || k < depth; k += kDepth, adds = true) {
    for (int64_t j = 0; j < columns; j += kBand) {
      int64_t lanes = columns - j;
      for (int64_t i = 0; i < rows; i += kFloatTokens) {
        with_constant<kFloatTokens>(rows - i, [&](auto count) {
          auto run = [&](Dense into) {
            dense_tile<count>(a.at(i, k), b.at(k, j), std::min(kDepth, depth - k), into, adds);
          };
          if (lanes >= kBand) return run(c.from(i, j));
          float edge[kFloatTokens][kBand] = {};
          for (int row = 0; adds && row < count; ++row)
            std::copy_n(c.at(i + row, j), lanes, edge[row]);
          run({edge[0], kBand});
          for (int row = 0; row < count; ++row) std::copy_n(edge[row], lanes, c.at(i + row, j));
        });
      }
    }
  }
}

}  // namespace ferrule

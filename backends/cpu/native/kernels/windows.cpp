// Windows that slide over [batch, height, width, channels]. A grid has its channels together and a
// row of columns has its taps together, so both ways between them are transposes, in registers.
#include <cmath>

#include "kernel.h"

namespace ferrule {
namespace {

// How windows lie along one side. The attributes are pairs: kernel, stride, padding and dilation.
struct WindowSide {
  WindowSide(const Call& call, int side)
      : taps(call.attrs[side]),
        stride(call.attrs[2 + side]),
        padding(call.attrs.size() > 5 ? call.attrs[4 + side] : 0),
        gap(call.attrs.size() > 7 ? call.attrs[6 + side] : 1) {}

  int64_t place(int64_t window, int64_t tap) const { return window * stride + tap * gap - padding; }

  // The first and the end of the `count` windows that reach the stride numbered `step`.
  std::pair<int64_t, int64_t> reaching(int64_t step, int64_t count) const {
    return {std::max<int64_t>(step - (taps - 1) / stride, 0), std::min(step + 1, count)};
  }

  int64_t taps, stride, padding, gap;
};

// Makes row[channel][tap] of taps[tap][channel]. A vector's spare lanes land on later channels,
// which are written after it: that is why the taps that do not fill a vector go first.
TILE void interleave_taps(const float* const* taps, int64_t area, int64_t channels, float* row) {
  int64_t whole = channels / kLanes * kLanes;
  for (int64_t channel = 0; channel < whole; channel += kLanes) {
    for (int64_t tap = (area - 1) / kLanes * kLanes; tap >= 0; tap -= kLanes) {
      Floats block[kLanes];
      repeat<kLanes>([&](auto i) { block[i] = load<Floats>(taps[tap + i] + channel); });
      transpose(block);
      repeat<kLanes>([&](auto i) {
        int64_t at = (channel + i) * area + tap;
        store_some(row + at, block[i], channels * area - at);
      });
    }
  }
  for (int64_t channel = whole; channel < channels; ++channel)
    for (int64_t tap = 0; tap < area; ++tap) row[channel * area + tap] = taps[tap][channel];
}

// Sums one stride of one line of the padded result. Its places take consecutive taps of each
// window that reaches them, so a lane is a place until the sums are turned.
TILE void fold_stride(const Operand& columns, const Operand& y, const WindowSide& down,
                      const WindowSide& across, int64_t line, int64_t step) {
  int64_t channels = y.width(), area = down.taps * across.taps, size = columns.size();
  int64_t image = line / y.shape[1], depth = line % y.shape[1] + down.padding;
  auto [top, bottom] = down.reaching(depth / down.stride, columns.shape[1]);
  auto [left, right] = across.reaching(step, columns.shape[2]);
  int64_t start = across.place(step, 0), end = std::min(across.stride, y.shape[2] - start);
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  for (int64_t phase = std::max<int64_t>(-start, 0); phase < end; phase += kLanes) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      Floats sums[kLanes] = {};
      for (int64_t i = top; i < bottom; ++i) {
        int64_t tap_down = depth - i * down.stride;
        for (int64_t j = left; tap_down < down.taps && j < right; ++j) {
          int64_t tap = (step - j) * across.stride + phase;
          if (tap >= across.taps) continue;
          int64_t window = (image * columns.shape[1] + i) * columns.shape[2] + j;
          int64_t first = (window * channels + channel) * area + tap_down * across.taps + tap;
          Ints inside = lane < int32_t(across.taps - tap);
          repeat<kLanes>([&](auto c) {
            int64_t at = std::min(first + c * area, size - 1);
            sums[c] += inside ? load_some(columns.floats() + at, size - at) : Floats{};
          });
        }
      }
      transpose(sums);
      float* out = y.floats() + (line * y.shape[2] + start + phase) * channels + channel;
      repeat<kLanes>([&](auto i) {
        if (phase + i < end) store_some(out + i * channels, sums[i], channels - channel);
      });
    }
  }
}

}  // namespace

KERNEL(im2col) {
  const Operand &x = call.in[0], &y = call.out[0];
  WindowSide down(call, 0), across(call, 1);
  int64_t channels = x.width(), area = down.taps * across.taps;
  // Zeros stand for the padding. Then each worker has the address of each tap.
  int64_t zero_bytes = round_up(channels * sizeof(float), 64), room = round_up(area, 16);
  uint8_t* scratch = call.workers.scratch(zero_bytes + call.workers.count() * room * sizeof(void*));
  auto* zeros = static_cast<const float*>(std::memset(scratch, 0, zero_bytes));
  auto* addresses = reinterpret_cast<const float**>(scratch + zero_bytes);
  std::fill_n(addresses, call.workers.count() * room, zeros);
  parallel_rows(call.workers, y.rows(), y.width(), [&](int64_t window, int worker) {
    auto [line, j] = std::div(window, y.shape[2]);
    auto [image, i] = std::div(line, y.shape[1]);
    const float** taps = addresses + worker * room;
    for (int64_t a = 0; a < down.taps; ++a) {
      for (int64_t b = 0; b < across.taps; ++b) {
        int64_t row = down.place(i, a), column = across.place(j, b);
        bool inside = row >= 0 && row < x.shape[1] && column >= 0 && column < x.shape[2];
        int64_t pixel = (image * x.shape[1] + row) * x.shape[2] + column;
        taps[a * across.taps + b] = inside ? x.floats() + pixel * channels : zeros;
      }
    }
    interleave_taps(taps, area, channels, y.floats() + window * y.width());
  });
}

KERNEL(col2im) {
  const Operand &columns = call.in[0], &y = call.out[0];
  WindowSide down(call, 0), across(call, 1);
  int64_t first = across.padding / across.stride;
  int64_t steps = divide_up(across.padding + y.shape[2], across.stride) - first;
  parallel_rows(call.workers, y.span(0, 2) * steps, y.width() * across.taps, [&](int64_t at, int) {
    fold_stride(columns, y, down, across, at / steps, first + at % steps);
  });
}

KERNEL(pool) {
  const Operand &x = call.in[0], &y = call.out[0];
  WindowSide down(call, 0), across(call, 1);
  bool largest = call.attrs[4];
  int64_t channels = x.width(), area = down.taps * across.taps;
  parallel_rows(call.workers, y.rows(), channels * area, [&](int64_t window, int) {
    auto [line, j] = std::div(window, y.shape[2]);
    auto [image, i] = std::div(line, y.shape[1]);
    int64_t corner = (image * x.shape[1] + down.place(i, 0)) * x.shape[2] + across.place(j, 0);
    each_vector(channels, [&](int64_t at, int64_t lanes) {
      Floats pooled = splat(largest ? -INFINITY : 0.f);
      for (int64_t a = 0; a < down.taps; ++a) {
        for (int64_t b = 0; b < across.taps; ++b) {
          Floats tap = load_some(x.floats() + (corner + a * x.shape[2] + b) * channels + at, lanes);
          pooled = !largest ? pooled + tap : pooled != pooled ? pooled : max(pooled, tap);
        }
      }
      store_some(y.floats() + window * channels + at, largest ? pooled : pooled / float(area),
                 lanes);
    });
  });
}

}  // namespace ferrule

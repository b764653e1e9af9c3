// The causal convolution ahead of a delta net.
#include "gates.h"
#include "recurrence.h"

namespace ferrule {
namespace {

constexpr int kMaxTaps = 8, kTaskChannels = 512;

template <int Taps>
void convolve(const Call& call, const Recurrence::Run& run, int64_t channel) {
  static constexpr float kZeros[kTaskChannels] = {};
  int64_t width = call.in[5].width(), count = std::min<int64_t>(kTaskChannels, width - channel);
  const float* w = call.in[6].floats() + channel * Taps;
  alignas(64) float taps[Taps][kTaskChannels];
  for (int64_t i = 0; i < count; ++i) {
    UNROLL for (int tap = 0; tap < Taps; ++tap) taps[tap][i] = w[i * Taps + tap];
  }
  // Before the run, the inputs are the rows of its state.
  auto input = [&](int64_t token) -> const float* {
    if (token >= run.first) return call.in[5].floats() + token * width + channel;
    return run.source ? run.source + (token - run.first + Taps - 1) * width + channel : kZeros;
  };
  for (int64_t token = run.first; token < run.end; ++token) {
    const float* rows[Taps];
    UNROLL for (int tap = 0; tap < Taps; ++tap) rows[tap] = input(token + 1 - Taps + tap);
    float* out = call.out[1].floats() + token * width + channel;
    each_vector(count, [&](int64_t i, int64_t lanes) {
      Floats sum{};
      UNROLL for (int tap = 0; tap < Taps; ++tap) {
        sum = fma(load_some(rows[tap] + i, lanes), load_some(taps[tap] + i, lanes), sum);
      }
      store_some(out + i, times_sigmoid(sum, sum), lanes);
    });
  }
  for (int row = 0; row < Taps - 1; ++row)  // In place, each row is read before it is replaced.
    std::copy_n(input(run.end + 1 - Taps + row), count, run.target + row * width + channel);
}

}  // namespace

KERNEL(causal_conv) {
  int64_t parts = divide_up(call.in[5].width(), kTaskChannels);
  Recurrence(call).each(call.workers, parts, [&](const Recurrence::Run& run, int64_t part) {
    with_constant<kMaxTaps>(call.in[6].width(),
                            [&](auto taps) { convolve<taps>(call, run, part * kTaskChannels); });
  });
}

}  // namespace ferrule

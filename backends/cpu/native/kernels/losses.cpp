// The cross-entropy of each row, and its gradient, in three passes that stay in the cache.
#include <cmath>

#include "kernel.h"

namespace ferrule {

KERNEL(cross_entropy) {
  int64_t width = call.in[0].width();
  parallel_rows(call.workers, call.in[0].rows(), width, [&](int64_t row, int) {
    const float* logits = call.in[0].floats() + row * width;
    float* slopes = call.out[0].floats() + row * width;
    auto some = [&](int64_t at, int64_t lanes) {
      Floats values = splat(-INFINITY);
      std::memcpy(&values, logits + at, lanes * sizeof(float));
      return values;
    };
    Floats peaks = splat(-INFINITY), totals{};
    each_vector(width, [&](int64_t at, int64_t lanes) { peaks = max(peaks, some(at, lanes)); });
    float peak = reduce(peaks, kLarger);
    each_vector(width, [&](int64_t at, int64_t lanes) {
      Floats weights = exp(some(at, lanes) - peak);
      store_some(slopes + at, weights, lanes);
      totals += weights;
    });
    float total = reduce(totals, kPlus), inverse = 1 / total;
    for (int64_t i = 0; i < width; ++i) slopes[i] *= inverse;
    int64_t target = call.in[1].ints()[row];
    bool present = target >= 0 && target < width;
    if (present) slopes[target] -= 1;
    call.out[1].floats()[row] = std::log(total) + (peak - (present ? logits[target] : 0));
  });
}

}  // namespace ferrule

// Attention among the tokens of one batch, with an online softmax. Each lane is a query, so scores
// are [key][query] and results are [column][query]: the softmax needs no horizontal step, and keys
// and values are only ever broadcast.
#include <cfloat>
#include <cmath>

#include "dense.h"
#include "kernel.h"

namespace ferrule {
namespace {

// e^x for an x that is not positive, to about 2e-7 + 1e-7 |x|, in two thirds of the instructions
// of `exp`. It is exactly 1 at 0, and 0 from -88 down, where 2^n has no exponent bits.
INLINE Floats fading(Floats x) {
  constexpr float kLog2E = 1.44269504f, kBiased = kRounder + 127;
  x = max(splat(-88.f), x);
  Floats rounded = fma(x, splat(kLog2E), splat(kBiased));
  return exp2_near_zero(fma(x, splat(kLog2E), kBiased - rounded)) * Floats(Ints(rounded) << 23);
}

// kBand queries of one head, and their softmax so far.
struct QueryBand {
  Ints firsts[2], ends[2];
  Floats peaks[2], totals[2];
  int64_t low, high;              // The keys that any of them sees.
  int64_t inner_low, inner_high;  // Those that all of them see.
  float *queries, *mixed;
};

// c[rows][kBand] becomes a b, or if it `Adds`, gains that. Its tiles are short, so the whole
// ones are inlined.
template <bool Adds>
TILE void multiply_band(Strided a, const float* b, int64_t rows, int64_t depth, float* c) {
  auto tile = [&](int64_t i, auto count) {
    band_tile<count>(a.at(i, 0), b, depth, {c + i * kBand, kBand}, Adds);
  };
  int64_t i = 0;
  for (; i + kFloatTokens <= rows; i += kFloatTokens)
    tile(i, std::integral_constant<int, kFloatTokens>());
  if (i < rows) with_constant<kFloatTokens - 1>(rows - i, [&](auto count) { tile(i, count); });
}

class SpanAttention {
 public:
  explicit SpanAttention(const Call& call)
      : call_(call),
        q_(call.in[0]),
        k_(call.in[1]),
        v_(call.in[2]),
        tokens_(q_.shape[0]),
        kv_heads_(k_.shape[1]) {
    carve({call.workers.scratch(carve({}))});
  }

  void run() const {
    // A head's rows are put together: a token apart, they would share a few sets of the cache.
    parallel_rows(call_.workers, k_.rows(), k_.width() + v_.width(), [&](int64_t row, int) {
      int64_t own = row % kv_heads_ * tokens_ + row / kv_heads_;
      std::copy_n(k_.floats() + row * k_.width(), k_.width(), keys_ + own * k_.width());
      std::copy_n(v_.floats() + row * v_.width(), v_.width(), values_ + own * v_.width());
    });
    int64_t blocks = divide_up(tokens_, kBlock);
    parallel(call_.workers, q_.shape[1] * blocks, [&](int64_t task, int worker) {
      attend(task / blocks, task % blocks * kBlock, own_ + worker * own_floats());
    });
  }

 private:
  static constexpr int64_t kBlock = 64;  // The queries of a task.
  static constexpr int64_t kKeys = 96;   // Those that are scored at a time.

  int64_t own_floats() const { return kKeys * kBand + kBlock * (k_.width() + v_.width()); }

  int64_t carve(Carver carver) {
    keys_ = carver.take(k_.size());
    values_ = carver.take(v_.size());
    own_ = carver.take(call_.workers.count() * own_floats());
    return carver.bytes;
  }

  void attend(int64_t head, int64_t token, float* own) const {
    QueryBand room[kBlock / kBand];
    std::span bands(room, divide_up(std::min(kBlock, tokens_ - token), kBand));
    float *scores = own, *next = own + kKeys * kBand;
    int64_t low = tokens_, high = 0, first_row = head / (q_.shape[1] / kv_heads_) * tokens_;
    for (size_t i = 0; i < bands.size(); ++i, next += kBand * (k_.width() + v_.width())) {
      bands[i] = start(head, token + i * kBand, next);
      low = std::min(low, bands[i].low), high = std::max(high, bands[i].high);
    }
    for (int64_t chunk = low, ahead = token; chunk < high; chunk += kKeys) {
      for (QueryBand& band : bands) {
        for (int i = 0; i < 2 && ahead < token + kBlock; ++i) ask_for(head, ahead++);
        int64_t key = std::max(chunk, band.low), count = std::min(chunk + kKeys, band.high) - key;
        if (count <= 0) continue;
        Strided keys{keys_ + (first_row + key) * k_.width(), k_.width(), 1};
        Strided values{values_ + (first_row + key) * v_.width(), 1, v_.width()};
        multiply_band<false>(keys, band.queries, count, k_.width(), scores);
        soften(band, key, count, scores);
        multiply_band<true>(values, scores, v_.width(), count, band.mixed);
      }
    }
    for (size_t i = 0; i < bands.size(); ++i) write(bands[i], head, token + i * kBand);
  }

  // A head's rows lie too far apart for the hardware to prefetch. This asks for a token's result,
  // and for its like among the next task's queries.
  void ask_for(int64_t head, int64_t token) const {
    int64_t row = token * q_.shape[1] + head, next = row + kBlock * q_.shape[1];
    for (int64_t j = 0; j < v_.width(); j += 16)
      prefetch<2, true>(call_.out[0].floats() + row * v_.width() + j);
    for (int64_t j = 0; j < q_.width(); j += 16) prefetch<2>(q_.floats() + next * q_.width() + j);
  }

  QueryBand start(int64_t head, int64_t token, float* room) const {
    QueryBand band{{}, {}, {}, {}, tokens_, 0, 0, tokens_, room, room + kBand * k_.width()};
    std::fill_n(room, kBand * (k_.width() + v_.width()), 0.f);
    float scale = call_.attrs[0],
          sink = call_.in.size() > 6 ? call_.in[6].floats()[head] : -INFINITY;
    for (int64_t i = 0; i < std::min<int64_t>(kBand, tokens_ - token); ++i) {
      int64_t first = std::max(call_.in[4].ints()[token + i], 0);
      int64_t end = std::min<int64_t>(call_.in[5].ints()[token + i], tokens_);
      band.firsts[i / kLanes][i % kLanes] = first, band.ends[i / kLanes][i % kLanes] = end;
      if (first < end) band.low = std::min(band.low, first), band.high = std::max(band.high, end);
      band.inner_low = std::max(band.inner_low, first);
      band.inner_high = std::min(band.inner_high, end);
      const float* query = q_.floats() + ((token + i) * q_.shape[1] + head) * q_.width();
      for (int64_t j = 0, width = q_.width(); j < width; ++j)
        room[j * kBand + i] = query[j] * scale;
    }
    // From -inf, a query that has seen no key yet would make a NaN.
    band.peaks[0] = band.peaks[1] = splat(std::max(sink, -FLT_MAX));
    band.totals[0] = band.totals[1] = splat(sink > -INFINITY ? 1.f : 0.f);
    return band;
  }

  // Turns scores into weights, and brings what the band has summed to their scale.
  TILE void soften(QueryBand& band, int64_t key, int64_t count, float* scores) const {
    auto* rows = reinterpret_cast<Floats(*)[2]>(scores);
    if (key < band.inner_low || key + count > band.inner_high) {
      for (int64_t i = 0; i < count; ++i) {
        Ints at = splat(int32_t(key + i));
        for (int v = 0; v < 2; ++v)
          rows[i][v] = (at >= band.firsts[v]) & (at < band.ends[v]) ? rows[i][v] : splat(-INFINITY);
      }
    }
    Floats peaks[2] = {band.peaks[0], band.peaks[1]}, totals[2] = {};
    for (int64_t i = 0; i < count; ++i)
      repeat<2>([&](auto v) { peaks[v] = max(peaks[v], rows[i][v]); });
    for (int64_t i = 0; i < count; ++i)
      repeat<2>([&](auto v) { totals[v] += rows[i][v] = fading(rows[i][v] - peaks[v]); });
    auto* mixed = reinterpret_cast<Floats(*)[2]>(band.mixed);
    repeat<2>([&](auto v) {
      Floats decay = fading(band.peaks[v] - peaks[v]);
      band.peaks[v] = peaks[v];
      band.totals[v] = fma(band.totals[v], decay, totals[v]);
      for (int64_t j = 0, width = v_.width(); j < width; ++j) mixed[j][v] *= decay;
    });
  }

  void write(const QueryBand& band, int64_t head, int64_t token) const {
    for (int64_t i = 0; i < std::min<int64_t>(kBand, tokens_ - token); ++i) {
      float total = band.totals[i / kLanes][i % kLanes], inverse = total ? 1 / total : 0;
      float* out = call_.out[0].floats() + ((token + i) * q_.shape[1] + head) * v_.width();
      for (int64_t j = 0, width = v_.width(); j < width; ++j)
        out[j] = band.mixed[j * kBand + i] * inverse;
    }
  }

  const Call& call_;
  const Operand &q_, &k_, &v_;
  const int64_t tokens_, kv_heads_;
  float *keys_, *values_, *own_;
};

}  // namespace

KERNEL(span_attention) { SpanAttention(call).run(); }

}  // namespace ferrule

// The composites that work on one token at a time, and the writes into a paged cache.
#include "format.h"
#include "gates.h"
#include "kernel.h"
#include "norm.h"

namespace ferrule {
namespace {

constexpr int kMaxHeadDim = 512;

struct Rotation {
  const Operand &cos, &sin;
  bool adjacent;
  int64_t offset;

  void apply(int64_t token, const float* __restrict head, int64_t width,
             float* __restrict out) const {
    int64_t pairs = cos.width();
    const float *c = cos.floats() + token * pairs, *s = sin.floats() + token * pairs;
    if (2 * pairs < width) std::copy_n(head, width, out);
    auto turn = [&](int64_t stride, int64_t apart) {
      for (int64_t i = 0, at = offset; i < pairs; ++i, at += stride) {
        out[at] = head[at] * c[i] - head[at + apart] * s[i];
        out[at + apart] = head[at] * s[i] + head[at + apart] * c[i];
      }
    };
    adjacent ? turn(2, 1) : turn(1, pairs);
  }
};

// The inputs start with (pool, x, slots).
void write_heads(const Call& call, const Rotation* rotation) {
  const Operand &pool = call.in[0], &x = call.in[1], &slots = call.in[2];
  const Format& format = format_of(pool.type);
  int64_t heads = pool.shape[1], page_size = pool.shape[2], width = pool.width();
  int64_t row_bytes = format.bytes(width);
  check_indices("cache slot", slots, pool.shape[0] * page_size);
  parallel_rows(call.workers, x.shape[0], heads * width, [&](int64_t token, int) {
    int64_t page = slots.ints()[token] / page_size, offset = slots.ints()[token] % page_size;
    for (int64_t head = 0; head < heads; ++head) {
      const float* values = x.floats() + (token * heads + head) * width;
      float turned[kMaxHeadDim];
      if (rotation) rotation->apply(token, values, width, turned);
      uint8_t* row = pool.data + ((page * heads + head) * page_size + offset) * row_bytes;
      format.encode(rotation ? turned : values, width, row);
    }
  });
}

// Each lane and the one `Apart` from it become their sum and their difference.
template <int Apart, int... Lane>
INLINE Floats butterfly(Floats x, std::integer_sequence<int, Lane...>) {
  Floats signs{(Lane & Apart ? -1.f : 1.f)...};
  return fma(x, signs, __builtin_shufflevector(x, x, (Lane ^ Apart)...));
}

// The fast Walsh-Hadamard transform of each `size` of `count` values.
TILE void spread(const float* x, int64_t count, int64_t size, float* out) {
  float factor = 1 / std::sqrt(float(size));
  each_vector(count, [&](int64_t at, int64_t lanes) {
    Floats values = load_some(x + at, lanes) * factor;
    repeat<std::countr_zero(unsigned{kLanes})>([&](auto stage) {
      if (1 << stage < size) values = butterfly<1 << stage>(values, kEachLane);
    });
    store_some(out + at, values, lanes);
  });
  for (int64_t apart = kLanes; apart < size; apart *= 2) {
    for (int64_t at = 0; at < count; at += kLanes) {
      if (at & apart) continue;
      Floats a = load<Floats>(out + at), b = load<Floats>(out + at + apart);
      store(out + at, a + b);
      store(out + at + apart, a - b);
    }
  }
}

}  // namespace

KERNEL(rms_norm) {
  const Operand& x = call.in[0];
  int64_t width = x.width();
  parallel_rows(call.workers, x.rows(), width, [&](int64_t row, int) {
    normalize(x.floats() + row * width, call.in[1].floats(), width, call.attrs[0],
              call.out[0].floats() + row * width);
  });
}

KERNEL(glu) {
  const float *gate = call.in[0].floats(), *up = call.in[1].floats();
  int64_t size = call.out[0].size();
  auto activation = Activation(call.attrs[0]);
  parallel_rows(call.workers, divide_up(size, kLanes), kLanes, [&](int64_t vector, int) {
    int64_t at = vector * kLanes, count = size - at;
    Floats values = glu(activation, load_some(gate + at, count), load_some(up + at, count));
    store_some(call.out[0].floats() + at, values, count);
  });
}

KERNEL(hadamard) {
  const Operand& x = call.in[0];
  int64_t width = x.width();
  parallel_rows(call.workers, x.rows(), width, [&](int64_t row, int) {
    spread(x.floats() + row * width, width, call.attrs[0], call.out[0].floats() + row * width);
  });
}

KERNEL(rope) {
  const Operand& x = call.in[0];
  Rotation rotation{call.in[1], call.in[2], call.attrs[0] != 0, int64_t(call.attrs[1])};
  int64_t heads = x.shape[1], width = x.width();
  parallel_rows(call.workers, x.shape[0], heads * width, [&](int64_t token, int) {
    for (int64_t at = token * heads * width; at < (token + 1) * heads * width; at += width)
      rotation.apply(token, x.floats() + at, width, call.out[0].floats() + at);
  });
}

KERNEL(cache_write) { write_heads(call, nullptr); }

KERNEL(rope_write) {
  Rotation rotation{call.in[3], call.in[4], call.attrs[0] != 0, int64_t(call.attrs[1])};
  write_heads(call, &rotation);
}

}  // namespace ferrule

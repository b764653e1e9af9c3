// Loops that do one thing as fast as it can be done, to measure the machine by. Each entry of the
// output is a task, and gets a sum of its work, so that none can be left out.
#include <numeric>

#include "kernel.h"

namespace ferrule {
namespace {

// Enough to hide an instruction's latency, and few enough for registers.
constexpr int kChains = 12;

TILE int32_t read_streams(const uint8_t* from, int64_t bytes) {
  constexpr int kStreams = 4;
  Ints sums[kStreams] = {};
  for (int64_t at = 0, length = bytes / kStreams; at < length; at += sizeof(Ints))
    repeat<kStreams>([&](auto i) {
      if (at % 64 == 0) prefetch<2>(from + i * length + at + 1024);
      sums[i] += load<Ints>(from + i * length + at);
    });
  return reduce(std::accumulate(sums, sums + kStreams, Ints{}), kPlus);
}

// With the instruction that prefill uses.
template <class Sum>
TILE int32_t multiply_chains(const Ints* operands, int64_t products) {
  constexpr bool kGrouped = requires { Sum::kTakesGroups; };
  constexpr int kTokens = kChains / 2, kSteps = kGrouped ? 32 : 1;
  Sum dots[kTokens][2];
  typename Sum::Codes codes[] = {Sum::prepare(operands[0], 0), Sum::prepare(operands[1], 0)};
  repeat<kChains>([&](auto i) { dots[i / 2][i % 2].start(Ints{}); });
  for (; products > 0; products -= kChains * kSteps * sizeof(Ints)) {
    asm volatile("" ::: "memory");
    if constexpr (kGrouped) {
      auto token = [&](int t) {
        return reinterpret_cast<const int8_t*>(operands) + 4 * kSteps * t;
      };
      Sum::template add_group<kSteps>(dots, [&](int, int v) { return codes[v]; }, token);
    } else {
      repeat<kChains>([&](auto i) { dots[i / 2][i % 2].add(codes[i % 2], operands[i / 2]); });
    }
  }
  Ints sum{};
  repeat<kChains>([&](auto i) { sum += dots[i / 2][i % 2].total(); });
  return reduce(sum, kPlus);
}

}  // namespace

// Sums the input. A task's share must be a multiple of 256 bytes.
KERNEL(read_memory) {
  int64_t tasks = call.out[0].size(), bytes = call.in[0].size() * 4 / tasks;
  parallel(call.workers, tasks, [&](int64_t task, int) {
    call.out[0].ints()[task] = read_streams(call.in[0].data + task * bytes, bytes);
  });
}

// Each task does as many multiply-adds as the attribute says, a multiple of 6,144, on the input's
// first 768 bytes.
KERNEL(multiply_bytes) {
  parallel(call.workers, call.out[0].size(), [&](int64_t task, int) {
    call.out[0].ints()[task] =
        multiply_chains<Dot<4>>(reinterpret_cast<const Ints*>(call.in[0].data), call.attrs[0]);
  });
}

}  // namespace ferrule

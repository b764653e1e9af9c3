// The runs of a recurrent op, whose inputs start with (pool, runs, positions, sources, targets).
#pragma once

#include <vector>

#include "kernel.h"

namespace ferrule {

class Recurrence {
 public:
  struct Run {
    int64_t first, end;   // Its tokens.
    const float* source;  // Null for zeros.
    float* target;
  };

  explicit Recurrence(const Call& call) {
    const Operand &pool = call.in[0], &runs = call.in[1];
    auto state = [&](const Operand& slots, int32_t run) {
      check_index("run", run, slots.size());
      check_index("state slot", slots.ints()[run], pool.shape[0]);
      return pool.floats() + slots.ints()[run] * pool.span(1, pool.rank);
    };
    for (int64_t first = 0, end = 0, tokens = runs.size(); first < tokens; first = end) {
      int32_t run = runs.ints()[first];
      while (end < tokens && runs.ints()[end] == run) ++end;
      const float* source = call.in[2].ints()[first] ? state(call.in[3], run) : nullptr;
      if (runs_.empty() || source != runs_.back().target) chains_.push_back(runs_.size());
      runs_.push_back({first, end, source, state(call.in[4], run)});
    }
    chains_.push_back(runs_.size());
  }

  // Calls body(run, part) for each run and each of a state's independent `parts`. Runs that go on
  // from one another stay in one task, in order.
  template <class Body>
  void each(Workers& workers, int64_t parts, const Body& body) const {
    int64_t chains = chains_.size() - 1;
    parallel(workers, parts * chains, [&](int64_t task, int) {
      for (size_t run = chains_[task % chains]; run < chains_[task % chains + 1]; ++run)
        body(runs_[run], task / chains);
    });
  }

 private:
  std::vector<Run> runs_;
  std::vector<size_t> chains_;  // Where each starts in `runs_`, and then the end.
};

}  // namespace ferrule

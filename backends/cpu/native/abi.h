// What the executor and the kernel libraries agree on. Neither side needs Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ferrule {

// The numbers are GGUF's.
enum class Type : int { kF32 = 0, kF16 = 1, kQ8_0 = 8, kI32 = 26 };

constexpr int kMaxRank = 6;

// A dense, row-major tensor, or a matrix that is `packed` into panels.
struct Operand {
  uint8_t* data;
  Type type;
  bool packed;
  int rank;
  int64_t shape[kMaxRank];

  int64_t span(int first_axis, int end_axis) const {
    int64_t product = 1;
    for (int axis = first_axis; axis < end_axis; ++axis) product *= shape[axis];
    return product;
  }
  int64_t size() const { return span(0, rank); }
  int64_t rows() const { return span(0, rank - 1); }
  int64_t width() const { return rank ? shape[rank - 1] : 1; }
  float* floats() const { return reinterpret_cast<float*>(data); }
  int32_t* ints() const { return reinterpret_cast<int32_t*>(data); }
};

class Workers {
 public:
  using Task = void (*)(const void* context, int64_t task, int worker);

  virtual int count() const = 0;
  // Runs tasks 0 to `tasks` - 1 on any workers and returns when all are done. A task may not throw.
  virtual void run(int64_t tasks, Task task, const void* context) = 0;
  // Uninitialized memory, aligned to a cache line, which is valid until the next call.
  virtual uint8_t* scratch(size_t bytes) = 0;

 protected:
  ~Workers() = default;
};

// Inputs and outputs are in the op's order. `attrs` are in the order of lowering.py's table.
struct Call {
  std::span<const Operand> in, out;
  std::span<const double> attrs;
  Workers& workers;
};

// Throws std::out_of_range for a bad index, before it writes anything.
using Kernel = void (*)(const Call&);

// A kernel library exports this as `ferrule_kernel`. It gives null for an unknown name.
using FindKernel = Kernel (*)(const char* name);

}  // namespace ferrule

// What every kernel file needs: registration, parallel loops and index checks.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "../abi.h"
#include "simd.h"

namespace ferrule {

// Each instance adds itself to the list that `ferrule_kernel` searches.
struct Registration {
  Registration(const char* name, Kernel kernel) : name(name), kernel(kernel), next(first) {
    first = this;
  }

  const char* name;
  Kernel kernel;
  const Registration* next;
  static inline const Registration* first = nullptr;
};

// Defines the kernel of the op `name`. Its argument is `call`.
#define KERNEL(name)                                                   \
  static void name##_kernel(const Call& call);                         \
  static const Registration name##_registration(#name, name##_kernel); \
  static void name##_kernel(const Call& call)

// Calls body(task, worker) for each task.
template <class Body>
void parallel(Workers& workers, int64_t tasks, const Body& body) {
  auto run = [](const void* context, int64_t task, int worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  if (tasks) workers.run(tasks, run, &body);
}

// Calls body(row, worker) for each row of about `cost` values. Work that is too small to repay
// handing it to another thread stays on this one.
template <class Body>
void parallel_rows(Workers& workers, int64_t rows, int64_t cost, const Body& body) {
  constexpr int64_t kValuesPerTask = 8192;
  int64_t batch = divide_up(kValuesPerTask, std::max<int64_t>(cost, 1));
  parallel(workers, divide_up(rows, batch), [&](int64_t task, int worker) {
    for (int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); ++row)
      body(row, worker);
  });
}

inline void check_index(const char* what, int64_t index, int64_t length) {
  if (index < 0 || index >= length)
    throw std::out_of_range(std::string(what) + " " + std::to_string(index) + " is outside 0 to " +
                            std::to_string(length - 1));
}

inline void check_indices(const char* what, const Operand& indices, int64_t length) {
  for (int64_t i = 0, size = indices.size(); i < size; ++i)
    check_index(what, indices.ints()[i], length);
}

// Hands out parts of the scratch. With no memory, it only adds up their sizes.
struct Carver {
  uint8_t* memory = nullptr;
  int64_t bytes = 0;

  template <class T = float>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(uintptr_t(memory) +
                                std::exchange(bytes, bytes + round_up(count * sizeof(T), 64)));
  }
};

}  // namespace ferrule

// Replays a lowered program: a list of kernel calls whose addresses and lengths are bound per run.
#pragma once

#include <string>
#include <vector>

#include "abi.h"

namespace ferrule {

// One tier's kernels. The library stays loaded for the life of the process.
class Library {
 public:
  explicit Library(const std::string& path);
  Kernel find(const std::string& name) const { return find_(name.c_str()); }

 private:
  FindKernel find_;
};

// An operand whose address and first length may not be known yet.
struct Argument {
  Argument(int buffer, uintptr_t offset, int type, bool packed, const std::vector<int64_t>& shape,
           int dim);

  int buffer;  // -1 if `offset` is an address.
  uintptr_t offset;
  int dim;  // Which extent gives the first length; -1 if it is fixed.
  Operand operand;
};

class Executor {
 public:
  void add_call(const Library& library, const std::string& kernel, std::vector<Argument> inputs,
                const std::vector<Argument>& outputs, std::vector<double> attrs);
  // Runs `body` min(count, limit) times, with the step number in `index`.
  void add_loop(const Argument& count, const Argument& index, int limit, const Executor& body);

  void run(Workers& workers, const std::vector<uintptr_t>& buffers,
           const std::vector<int64_t>& extents);

 private:
  struct Instruction {
    Kernel kernel;  // Null for a loop.
    std::vector<Argument> arguments;
    size_t inputs;
    std::vector<double> attrs;
    std::vector<Executor> body;
  };

  std::vector<Instruction> instructions_;
  std::vector<Operand> bound_;
};

}  // namespace ferrule

#include "executor.h"

#include <algorithm>
#include <stdexcept>

#include "system.h"

namespace ferrule {

Library::Library(const std::string& path) {
  find_ = reinterpret_cast<FindKernel>(os::symbol(path, "ferrule_kernel"));
}

Argument::Argument(int buffer, uintptr_t offset, int type, bool packed,
                   const std::vector<int64_t>& shape, int dim)
    : buffer(buffer), offset(offset), dim(dim) {
  if (shape.size() > kMaxRank) throw std::invalid_argument("too many axes");
  operand = {nullptr, static_cast<Type>(type), packed, static_cast<int>(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), operand.shape);
}

void Executor::add_call(const Library& library, const std::string& kernel,
                        std::vector<Argument> inputs, const std::vector<Argument>& outputs,
                        std::vector<double> attrs) {
  Kernel found = library.find(kernel);
  if (!found) throw std::invalid_argument("there is no kernel named " + kernel);
  size_t count = inputs.size();
  inputs.insert(inputs.end(), outputs.begin(), outputs.end());
  instructions_.push_back({found, std::move(inputs), count, std::move(attrs), {}});
}

void Executor::add_loop(const Argument& count, const Argument& index, int limit,
                        const Executor& body) {
  instructions_.push_back({nullptr, {count, index}, 1, {static_cast<double>(limit)}, {body}});
}

void Executor::run(Workers& workers, const std::vector<uintptr_t>& buffers,
                   const std::vector<int64_t>& extents) {
  for (Instruction& instruction : instructions_) {
    bound_.clear();
    for (const Argument& argument : instruction.arguments) {
      Operand& operand = bound_.emplace_back(argument.operand);
      uintptr_t base = argument.buffer < 0 ? 0 : buffers.at(argument.buffer);
      operand.data = reinterpret_cast<uint8_t*>(base + argument.offset);
      if (argument.dim >= 0) operand.shape[0] = extents.at(argument.dim);
    }
    std::span<const Operand> operands(bound_);
    auto in = operands.first(instruction.inputs), out = operands.subspan(instruction.inputs);
    if (instruction.kernel) {
      if (out[0].size()) instruction.kernel({in, out, instruction.attrs, workers});
      continue;
    }
    int steps = std::min(*in[0].ints(), static_cast<int>(instruction.attrs[0]));
    for (int step = 0; step < steps; ++step) {
      *out[0].ints() = step;
      instruction.body[0].run(workers, buffers, extents);
    }
  }
}

}  // namespace ferrule

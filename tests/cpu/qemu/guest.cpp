// Runs the calls that proxy.cpp forwards to its standard input. It is linked with one tier.
#include <sys/socket.h>

#include <cstdio>
#include <map>
#include <vector>

#include "kernels/format.h"
#include "wire.h"

extern "C" ferrule::Kernel ferrule_kernel(const char* name);

namespace ferrule {
namespace {

struct alignas(64) Line {
  uint8_t bytes[64];
};

// Plays every worker in turn, since threads that spin are slow to emulate.
class Turns final : public Workers {
 public:
  explicit Turns(int count) : count_(count) {}

  int count() const override { return count_; }
  void run(int64_t tasks, Task task, const void* context) override {
    for (int64_t i = 0; i < tasks; ++i) task(context, i, i % count_);
  }
  uint8_t* scratch(size_t bytes) override {
    static std::vector<Line> lines;
    lines.resize(std::max(lines.size(), bytes / sizeof(Line) + 1));
    return lines[0].bytes;
  }

 private:
  int count_;
};

size_t bytes_of(const Operand& operand) {
  int64_t values = operand.size();
  if (operand.packed) {  // Each matrix of a stack is padded by itself.
    int64_t rows = operand.shape[operand.rank - 2];
    values = values / rows * round_up(rows, kPanelRows);
  }
  return format_of(operand.type).bytes(values);
}

Reply attempt(const char* name, const Call& call) {
  Reply reply{};
  try {
    Kernel kernel = ferrule_kernel(name);
    if (!kernel) throw std::invalid_argument(std::string("there is no kernel named ") + name);
    kernel(call);
  } catch (const std::exception& error) {
    bool index = dynamic_cast<const std::out_of_range*>(&error);
    reply.outcome = index ? Reply::kBadIndex : Reply::kFailed;
    std::snprintf(reply.message, sizeof reply.message, "%s", error.what());
  }
  return reply;
}

void serve(Wire wire) {
  Request request;
  wire.receive(&request);
  std::vector<Operand> operands(request.inputs + request.outputs);
  std::vector<double> attrs(request.attrs);
  wire.receive(operands.data(), operands.size());
  wire.receive(attrs.data(), attrs.size());

  // Operands that share an address there share one here, for the kernels that work in place.
  std::map<uint8_t*, std::vector<Line>> copies;
  std::vector<size_t> sizes;
  for (const Operand& operand : operands) {
    sizes.push_back(bytes_of(operand));
    auto& copy = copies[operand.data];
    copy.resize(std::max(copy.size(), sizes.back() / sizeof(Line) + 2));
  }
  wire.send(sizes.data(), sizes.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    uint8_t*& data = operands[i].data;
    data = copies[data][0].bytes + reinterpret_cast<uintptr_t>(data) % sizeof(Line);
    wire.receive(data, sizes[i]);
  }

  Turns workers(request.workers);
  std::span<const Operand> all(operands);
  Call call{all.first(request.inputs), all.subspan(request.inputs), attrs, workers};
  Reply reply = attempt(request.kernel, call);
  wire.send(&reply);
  for (size_t i = request.inputs; i < operands.size(); ++i) wire.send(operands[i].data, sizes[i]);
}

}  // namespace
}  // namespace ferrule

int main() {
  for (char next; recv(STDIN_FILENO, &next, 1, MSG_PEEK) > 0;) ferrule::serve({STDIN_FILENO});
}

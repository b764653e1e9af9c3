// Graphs. Of the nodes that are free to run, the first goes next, or the last if the order is
// descending, so a missing edge shows.

#include <set>

#include "driver.h"

namespace emulation {
namespace {

struct Node {
  Work work;
  size_t dependencies;
  std::vector<size_t> dependents;
};
using Nodes = std::vector<Node>;

struct Graph : Object {
  static constexpr const char* KIND = "graph";
  Graph() : Object(KIND) {}

  Nodes nodes;
};

struct Executable : Object {
  static constexpr const char* KIND = "executable graph";
  explicit Executable(const Nodes& nodes) : Object(KIND), nodes(std::make_shared<Nodes>(nodes)) {}

  std::shared_ptr<const Nodes> nodes;  // Shared with the launches that have yet to run.
};

// A node's handle is its graph's, and then its place.
constexpr int PLACE_BITS = 24;

size_t place_in(Handle graph, Handle node) {
  if (node >> PLACE_BITS != graph) refuse(INVALID_VALUE, "a node is not in the graph");
  return node & ((1 << PLACE_BITS) - 1);
}

Handle add_node(Handle graph, const Handle* dependencies, size_t count, Work work) {
  Nodes& nodes = find<Graph>(graph)->nodes;
  std::set<size_t> places;
  for (size_t i = 0; i < count; ++i) places.insert(place_in(graph, dependencies[i]));
  if (places.size() < count) refuse(INVALID_VALUE, "a dependency is listed twice");
  for (size_t place : places) nodes[place].dependents.push_back(nodes.size());
  nodes.push_back({std::move(work), count, {}});
  return graph << PLACE_BITS | (nodes.size() - 1);
}

void run(const Nodes& nodes) {
  std::vector<size_t> met(nodes.size());
  std::set<size_t> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i].dependencies) ready.insert(i);
  }
  while (!ready.empty()) {
    auto next = settings.descending ? std::prev(ready.end()) : ready.begin();
    const Node& node = nodes[ready.extract(next).value()];
    node.work();
    for (size_t later : node.dependents) {
      if (++met[later] == nodes[later].dependencies) ready.insert(later);
    }
  }
}

}  // namespace

CALL(cuGraphCreate, Handle* graph, unsigned) { *graph = add(std::make_shared<Graph>()); }

CALL(cuGraphAddKernelNode, Handle* node, Handle graph, const Handle* dependencies, size_t count,
     const KernelParameters* parameters) {
  *node = add_node(graph, dependencies, count, prepare_launch(*parameters));
}

CALL(cuGraphAddEventRecordNode, Handle* node, Handle graph, const Handle* dependencies,
     size_t count, Handle event) {
  *node = add_node(graph, dependencies, count, prepare_record(event));
}

CALL(cuGraphInstantiateWithFlags, Handle* executable, Handle graph, unsigned long long) {
  *executable = add(std::make_shared<Executable>(find<Graph>(graph)->nodes));
}

CALL(cuGraphLaunch, Handle handle, Handle stream) {
  auto executable = find<Executable>(handle);
  if (executable->device != current_device()) refuse(INVALID_VALUE, "the graph is another GPU's");
  enqueue(stream, [nodes = executable->nodes] {
    if (!settings.idle) run(*nodes);
  });
}

CALL(cuGraphExecDestroy, Handle executable) { destroy<Executable>(executable); }

CALL(cuGraphDestroy, Handle graph) { destroy<Graph>(graph); }

}  // namespace emulation

#include "emulator/graph.h"

#include <cstdio>
#include <unordered_map>

#include "common/text.h"

namespace fargpu::emulator {
namespace {

using Handles = std::vector<CUgraphNode>;

void check_plain_edges(const CUgraphEdgeData* edge_data, size_t count) {
  for (const CUgraphEdgeData& edge : std::span(edge_data, edge_data == nullptr ? 0 : count)) {
    if (edge.from_port != 0 || edge.to_port != 0 || edge.type != 0) refuse_feature("programmatic graph edges");
  }
}

template <class Chosen>
Handles nodes_where(const Graph& graph, const Chosen& chosen) {
  Handles handles;
  for (const auto& node : graph.nodes) {
    if (chosen(*node)) handles.push_back(handle_of(*node));
  }
  return handles;
}

// Without an array, gives the number. With one, fills it, clears what is left over and gives the number filled.
void report(const Handles& all, CUgraphNode* nodes, CUgraphEdgeData* edge_data, size_t* count) {
  const size_t capacity = given(count);
  require(nodes != nullptr || edge_data == nullptr);
  *count = nodes == nullptr ? all.size() : std::min(capacity, all.size());
  if (nodes == nullptr) return;
  std::fill_n(std::copy_n(all.begin(), *count, nodes), capacity - *count, nullptr);
  if (edge_data != nullptr) std::fill_n(edge_data, *count, CUgraphEdgeData{});
}

// Either all of the edges change or none does.
void change_edges(const Graph& graph, const CUgraphNode* from, const CUgraphNode* to, size_t count, bool adding) {
  require(count == 0 || (from != nullptr && to != nullptr));
  std::unordered_map<uint64_t, Handles> changed;
  for (size_t i = 0; i < count; ++i) {
    const std::array ends{from[i], to[i]};
    check_dependencies(graph, ends.data(), ends.size());
    const auto node = find<Node>(to[i]);
    Handles& dependencies = changed.try_emplace(node->id, node->dependencies).first->second;
    const bool existed = std::erase(dependencies, from[i]) != 0;
    require(existed != adding);
    if (adding) dependencies.push_back(from[i]);
  }
  for (auto& [id, dependencies] : changed) find<Node>(pointer_to(id))->dependencies = std::move(dependencies);
}

}  // namespace

void Node::on_retire() {
  for (const auto& child : children) retire(child->id);
}

CUgraphNodeType Node::type() const {
  if (operation) return operation->type();
  if (conditional) return CU_GRAPH_NODE_TYPE_CONDITIONAL;
  return !children.empty() ? CU_GRAPH_NODE_TYPE_GRAPH : CU_GRAPH_NODE_TYPE_EMPTY;
}

void Graph::on_retire() {
  for (const auto& node : nodes) retire(node->id);
  nodes.clear();
  user_objects.clear();
  conditions.clear();
}

bool Graph::has(CUgraphNodeType type) const {
  return std::ranges::any_of(nodes, [&](const auto& node) {
    return node->type() == type ||
           std::ranges::any_of(node->children, [&](const auto& child) { return child->has(type); });
  });
}

std::span<const CUgraphNode> check_dependencies(const Graph& graph, const CUgraphNode* nodes, size_t count,
                                                const CUgraphEdgeData* edge_data) {
  require(count == 0 || nodes != nullptr);
  const std::span list(nodes, count);
  for (CUgraphNode node : list) require(find<Node>(node)->graph == &graph && std::ranges::count(list, node) == 1);
  check_plain_edges(edge_data, count);
  return list;
}

Node& add_node(Graph& graph, std::span<const CUgraphNode> dependencies, OperationPtr operation) {
  Node& node = *graph.nodes.emplace_back(create<Node>());
  node.graph = &graph;
  node.operation = std::move(operation);
  node.dependencies.assign(dependencies.begin(), dependencies.end());
  return node;
}

std::shared_ptr<Graph> clone_graph(const Graph& original) {
  require(!original.has_memory_nodes() && !original.has(CU_GRAPH_NODE_TYPE_CONDITIONAL), CUDA_ERROR_NOT_SUPPORTED);
  auto graph = create<Graph>();
  graph->user_objects = original.user_objects;
  std::unordered_map<CUgraphNode, CUgraphNode> twins;
  for (const auto& node : original.nodes) {
    Node& twin = add_node(*graph, node->dependencies, node->operation);
    twin.original = handle_of(*node);
    twins[twin.original] = handle_of(twin);
    for (const auto& child : node->children) twin.children.emplace_back(clone_graph(*child))->embedded = true;
  }
  for (const auto& node : graph->nodes) {
    for (CUgraphNode& dependency : node->dependencies) dependency = twins[dependency];
  }
  return graph;
}

extern "C" {

CUresult cuGraphCreate(CUgraph* handle, unsigned flags) {
  return api([&] {
    require(handle != nullptr && flags == 0);
    *handle = handle_of(*create<Graph>());
  });
}

CUresult cuGraphClone(CUgraph* handle, CUgraph original) {
  return api([&] {
    require(handle != nullptr);
    *handle = handle_of(*clone_graph(*find<Graph>(original)));
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  return api([&] {
    const auto graph = find<Graph>(handle);
    require(!graph->embedded && !graph->capturing);
    retire(handle);
  });
}

CUresult cuGraphDebugDotPrint(CUgraph handle, const char* path, unsigned /*flags*/) {
  return api([&] {
    std::string drawing = "digraph dot {\n";
    for (const auto& node : find<Graph>(handle)->nodes) {
      drawing += text("  n{};\n", node->id);
      for (CUgraphNode before : node->dependencies) drawing += text("  n{} -> n{};\n", address_of(before), node->id);
    }
    std::FILE* file = std::fopen(&given(path), "we");
    require(file != nullptr, CUDA_ERROR_OPERATING_SYSTEM);
    std::fprintf(file, "%s}\n", drawing.c_str());
    require(std::fclose(file) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  });
}

CUresult cuGraphDestroyNode(CUgraphNode handle) {
  return api([&] {
    const auto node = find<Node>(handle);
    require(!node->graph->has_memory_nodes(), CUDA_ERROR_NOT_SUPPORTED);
    std::erase(node->graph->nodes, node);
    for (const auto& other : node->graph->nodes) std::erase(other->dependencies, handle);
    retire(handle);
  });
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edge_data, size_t count) {
  return api([&] {
    check_plain_edges(edge_data, count);
    change_edges(*find<Graph>(graph), from, to, count, true);
  });
}

CUresult cuGraphRemoveDependencies(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edge_data, size_t count) {
  return api([&] {
    const auto graph = find<Graph>(handle);
    require(!graph->has_memory_nodes(), CUDA_ERROR_NOT_SUPPORTED);
    check_plain_edges(edge_data, count);
    change_edges(*graph, from, to, count, false);
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return api([&] { given(type) = find<Node>(node)->type(); });
}

CUresult cuGraphNodeFindInClone(CUgraphNode* twin, CUgraphNode original, CUgraph graph) {
  return api([&] {
    find<Node>(original);
    const Handles found = nodes_where(*find<Graph>(graph), [&](const Node& node) { return node.original == original; });
    require(!found.empty());
    given(twin) = found.front();
  });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return api(
      [&] { report(nodes_where(*find<Graph>(graph), [](const Node&) { return true; }), nodes, nullptr, count); });
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return api([&] {
    const auto is_root = [](const Node& node) { return node.dependencies.empty(); };
    report(nodes_where(*find<Graph>(graph), is_root), nodes, nullptr, count);
  });
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* edge_data, size_t* count) {
  return api([&] {
    require((from == nullptr) == (to == nullptr));
    Handles sources;
    Handles targets;
    for (const auto& node : find<Graph>(graph)->nodes) {
      sources.insert(sources.end(), node->dependencies.begin(), node->dependencies.end());
      targets.resize(sources.size(), handle_of(*node));
    }
    size_t capacity = given(count);
    report(sources, from, edge_data, &capacity);
    report(targets, to, nullptr, count);
  });
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode* nodes, CUgraphEdgeData* edge_data, size_t* count) {
  return api([&] { report(find<Node>(node)->dependencies, nodes, edge_data, count); });
}

CUresult cuGraphNodeGetDependentNodes(CUgraphNode handle, CUgraphNode* nodes, CUgraphEdgeData* edge_data,
                                      size_t* count) {
  return api([&] {
    const auto follows = [&](const Node& node) { return std::ranges::count(node.dependencies, handle) != 0; };
    report(nodes_where(*find<Node>(handle)->graph, follows), nodes, edge_data, count);
  });
}

}  // extern "C"
}  // namespace fargpu::emulator

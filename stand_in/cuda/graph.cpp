#include "graph.h"

#include "context.h"

namespace stand_in {

void Graph::replay(Stream& stream) const {
  const Position start = stream.end();
  std::vector<Position> ends;
  for (const Node& node : nodes) {
    Stream& branch = node.branch ? stream.branch(node.branch - 1) : stream;
    if (node.after.empty()) branch.follow(start);
    for (size_t earlier : node.after) branch.follow(ends[earlier]);
    node.command(branch);
    ends.push_back(branch.end());
  }
  std::set<Stream*> joined;
  for (auto end = ends.rbegin(); end != ends.rend(); ++end) {
    if (joined.insert(end->stream).second) stream.follow(*end);
  }
}

bool Graph::all_lead_to(Nodes last) const {
  for (size_t index = nodes.size(); index--;) {
    if (!last.contains(index)) return false;
    last.insert(nodes[index].after.begin(), nodes[index].after.end());
  }
  return true;
}

namespace {

struct Executable {
  std::shared_ptr<const Graph> graph;
  std::mutex mutex;
  Position last_launch;
};

struct UserObject {
  std::shared_ptr<void> payload;
  unsigned references;
};

// CUDA calls the destructors of user objects from a thread of its own.
auto& destructors = *new Stream(0);

Graph& graph_of(cudaGraph_t handle) {
  require(handle);
  return *reinterpret_cast<Graph*>(handle);
}

void release(UserObject* object, unsigned count) {
  require(count <= object->references);
  if (!(object->references -= count)) delete object;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtime_call([&] {
    require(!nodes, cudaErrorNotSupported);
    *count = graph_of(graph).nodes.size();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call([&] { delete &graph_of(graph); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return runtime_call([&] {
    auto copy = std::make_shared<const Graph>(graph_of(graph));
    *executable = reinterpret_cast<cudaGraphExec_t>(new Executable{copy, {}, {}});
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call([&] { delete reinterpret_cast<Executable*>(executable); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream_handle) {
  cudaStreamCaptureStatus status;
  if (cudaError_t error = cudaStreamIsCapturing(stream_handle, &status)) return error;
  return runtime_call([&] {
    require(handle);
    require(status == cudaStreamCaptureStatusNone, cudaErrorStreamCaptureUnsupported);
    auto& executable = *reinterpret_cast<Executable*>(handle);
    Stream& stream = stream_of(stream_handle);
    std::lock_guard lock(executable.mutex);
    stream.follow(executable.last_launch);
    executable.graph->replay(stream);
    stream.submit([graph = executable.graph] {});  // A graph outlives its launches.
    executable.last_launch = stream.end();
  });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy, unsigned references,
                                 unsigned) {
  return runtime_call([&] {
    std::shared_ptr<void> payload(pointer, [destroy](void* ended) { destructors.enqueue([=] { destroy(ended); }); });
    *object = reinterpret_cast<cudaUserObject_t>(new UserObject{payload, references});
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return runtime_call([&] { release(reinterpret_cast<UserObject*>(object), count); });
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle, unsigned count, unsigned flags) {
  return runtime_call([&] {
    auto* object = reinterpret_cast<UserObject*>(handle);
    graph_of(graph).user_objects.push_back(object->payload);
    if (flags & cudaGraphUserObjectMove) release(object, count);
  });
}

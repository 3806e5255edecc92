#include "capture.h"

#include <map>
#include <thread>

#include "context.h"

namespace stand_in {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  Stream* origin;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();  // Null once the capture has ended.
  size_t branches = 1;
  bool invalidated = false;
};

namespace {

// A stream's part in a capture.
struct Member {
  std::shared_ptr<Capture> capture;
  size_t branch;
  Nodes last;
};

auto& mutex = *new std::mutex;
auto& members = *new std::map<Stream*, Member>;
unsigned long long captures_begun = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Member* member_of(Stream& stream) {
  const auto found = members.find(&stream);
  return found == members.end() ? nullptr : &found->second;
}

Member* valid_member_of(Stream& stream) {
  Member* member = member_of(stream);
  require(!member || !member->capture->invalidated, cudaErrorStreamCaptureInvalidated);
  return member;
}

[[noreturn]] void invalidate(Capture& capture, cudaError_t error) {
  capture.invalidated = true;
  throw error;
}

template <class Predicate>
void forbid_if(Predicate forbids) {
  std::lock_guard lock(mutex);
  bool forbidden = false;
  for (auto& [stream, member] : members) {
    if (forbids(*stream, *member.capture)) forbidden = member.capture->invalidated = true;
  }
  require(!forbidden, cudaErrorStreamCaptureUnsupported);
}

void begin_capture(Stream& stream, cudaStreamCaptureMode mode) {
  std::lock_guard lock(mutex);
  require(&stream != &default_stream(stream.device), cudaErrorStreamCaptureUnsupported);
  require(!member_of(stream), cudaErrorIllegalState);
  members[&stream] = {std::make_shared<Capture>(++captures_begun, mode, &stream), 0, {}};
}

std::unique_ptr<Graph> end_capture(Stream& stream) {
  std::lock_guard lock(mutex);
  require(member_of(stream), cudaErrorIllegalState);
  const auto [capture, branch, last] = *member_of(stream);
  if (capture->origin != &stream) invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id()) {
    invalidate(*capture, cudaErrorStreamCaptureWrongThread);
  }
  std::erase_if(members, [id = capture->id](const auto& entry) { return entry.second.capture->id == id; });
  auto graph = std::move(capture->graph);
  require(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
  require(graph->all_lead_to(last), cudaErrorStreamCaptureUnjoined);
  return graph;
}

}  // namespace

void issue(Stream& stream, Command command) {
  std::unique_lock lock(mutex);
  if (Member* member = valid_member_of(stream)) {
    auto& nodes = member->capture->graph->nodes;
    nodes.push_back({std::move(command), member->branch, member->last});
    member->last = {nodes.size() - 1};
    return;
  }
  lock.unlock();
  stream.wait_for_room(kLaunchQueueDepth);
  command(stream);
}

void issue_job(Stream& stream, Job job) {
  issue(stream, [job = std::move(job)](Stream& target) { target.submit(job); });
}

Mark mark_end(Stream& stream) {
  std::lock_guard lock(mutex);
  if (Member* member = valid_member_of(stream)) return {{}, member->capture, member->last};
  return {stream.end(), nullptr, {}};
}

void wait_for(Stream& stream, const Mark& mark) {
  std::lock_guard lock(mutex);
  Member* member = valid_member_of(stream);
  if (!mark.capture) {
    if (member && mark.position.stream) invalidate(*member->capture, cudaErrorStreamCaptureIsolation);
    stream.follow(mark.position);
    return;
  }
  require(mark.capture->graph != nullptr);  // The nodes of a capture that has ended are no work to wait for.
  if (!member) {
    if (&stream == &default_stream(stream.device)) invalidate(*mark.capture, cudaErrorStreamCaptureImplicit);
    members[&stream] = {mark.capture, mark.capture->branches++, mark.nodes};
  } else if (member->capture == mark.capture) {
    member->last.insert(mark.nodes.begin(), mark.nodes.end());
  } else {
    mark.capture->invalidated = true;
    invalidate(*member->capture, cudaErrorStreamCaptureMerge);
  }
}

unsigned long long capture_id(Stream& stream) {
  std::lock_guard lock(mutex);
  const Member* member = member_of(stream);
  return member ? member->capture->id : 0;
}

void forbid_during_capture_of(Stream& stream) {
  forbid_if([&](const Stream& captured, const Capture&) { return &captured == &stream; });
}

void forbid_during_capture_on(int device) {
  forbid_if([&](const Stream& captured, const Capture&) { return captured.device == device; });
}

void forbid_if_captured(const Mark& mark) {
  std::lock_guard lock(mutex);
  if (mark.capture) invalidate(*mark.capture, cudaErrorCapturedEvent);
}

void forbid_by_capture_mode() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return;
  forbid_if([](const Stream&, const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
    return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
  });
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return runtime_call([&] { std::swap(*mode, thread_mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call([&] { begin_capture(stream_of(stream), mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return runtime_call([&] { *graph = reinterpret_cast<cudaGraph_t>(end_capture(stream_of(stream)).release()); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  return runtime_call([&] {
    std::lock_guard lock(mutex);
    const Member* member = member_of(stream_of(stream));
    *status = cudaStreamCaptureStatusNone;
    if (!member) return;
    *status = member->capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = member->capture->id;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(member->capture->graph.get());
    thread_local std::vector<cudaGraphNode_t> last;
    thread_local std::vector<cudaGraphEdgeData> plain_edges;
    last.clear();
    for (size_t node : member->last) last.push_back(reinterpret_cast<cudaGraphNode_t>(node + 1));
    plain_edges.resize(last.size());
    if (dependencies) *dependencies = last.data();
    if (edges) *edges = plain_edges.data();
    if (dependency_count) *dependency_count = last.size();
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

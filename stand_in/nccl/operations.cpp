// NCCL's functions that move data, with the checks of its misc/argcheck.cc.
#include <optional>

#include "../cuda/context.h"
#include "../cuda/journal.h"
#include "collectives.h"
#include "group.h"

using namespace stand_in;

namespace {

struct Request {
  const char* function;
  ncclComm_t handle;
  cudaStream_t stream;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  std::optional<ncclRedOp_t> op = {};
  std::optional<int> root = {}, peer = {};
};

std::atomic<int> next_user_op = ncclNumOps;

void record(const Request& request) {
  std::vector<Argument> arguments{{"comm", request.handle},   {"stream", request.stream}, {"input", request.input},
                                  {"output", request.output}, {"count", request.count},   {"dtype", request.type}};
  if (request.op) arguments.emplace_back("op", *request.op);
  if (request.root) arguments.emplace_back("root", *request.root);
  if (request.peer) arguments.emplace_back("peer", *request.peer);
  record_call(request.function, std::move(arguments));
}

// A request that has passed the checks.
class Checked {
 public:
  explicit Checked(const Request& request)
      : request_(request), communicator_(Communicator::of(request.handle, request.function)) {
    initialise();
    check(!communicator_->revoked, ncclInvalidUsage, named("communicator was revoked"));
    communicator_->require_ready();
    const int other = request.root.value_or(request.peer.value_or(0));
    check(other >= 0 && other < size(), ncclInvalidArgument,
          named("invalid root " + std::to_string(other) + " (root should be in the 0.." + std::to_string(size()) +
                " range)"));
    bytes_ = request.count * size_of(request.type);
    stream_ = is_default(request.stream) ? &default_stream(communicator_->device) : &stream_of(request.stream);
    require(stream_->device == communicator_->device, cudaErrorInvalidResourceHandle);
  }

  int size() const { return communicator_->size; }
  bool is_root() const { return request_.root == communicator_->rank; }

  void add_collective(void (*kernel)(Communicator&, const Collective&)) const {
    const Collective call{purpose(), input(), output(), request_.count, bytes_, request_.root.value_or(kEveryRank),
                          reduction()};
    if (!bytes_) return;  // NCCL drops an empty collective.
    add_operation(communicator_, {stream_, [=, communicator = communicator_] { kernel(*communicator, call); }, {}});
  }

  void add_send(int peer, size_t part = 0) const { add_message(peer, true, input() + part * bytes_); }
  void add_receive(int peer, size_t part = 0) const { add_message(peer, false, output() + part * bytes_); }

 private:
  char* input() const { return static_cast<char*>(const_cast<void*>(request_.input)); }
  char* output() const { return static_cast<char*>(request_.output); }
  std::string named(const std::string& text) const { return request_.function + (" : " + text); }

  std::string purpose() const {
    std::string text = request_.function;
    if (text == "ncclBcast") text = "ncclBroadcast";
    if (request_.root) text += " root=" + std::to_string(*request_.root);
    if (request_.op) text += " dtype=" + std::to_string(request_.type);
    if (request_.op) text += " op=" + std::to_string(std::min(*request_.op, ncclNumOps));
    return text;
  }

  Reduction reduction() const {
    const ncclRedOp_t op = request_.op.value_or(ncclSum);
    if (op >= 0 && op < ncclNumOps) return {op, request_.type, size()};
    std::lock_guard lock(communicator_->tables_mutex);
    const auto found = communicator_->reductions.find(op);
    check(found != communicator_->reductions.end(), ncclInvalidArgument,
          named("reduction operation " + std::to_string(op) + " unknown to this communicator"));
    check(found->second.type() == request_.type, ncclInvalidArgument,
          "Data type supplied to user-created ncclRedOp_t does not match type given to reduction operation");
    return found->second;
  }

  void add_message(int peer, bool outgoing, char* data) const {
    if (!bytes_ && !request_.peer) return;  // Part of an empty collective.
    add_operation(communicator_, {stream_, nullptr, {peer, outgoing, data, bytes_, "a message"}});
  }

  const Request& request_;
  const CommunicatorPointer communicator_;
  size_t bytes_;
  Stream* stream_;
};

ncclResult_t enqueue(const Request& request, const std::function<void(const Checked&)>& add) {
  if (is_dry_run()) return ncclSuccess;
  record(request);
  return grouped_call([&] { add(Checked(request)); });
}

ncclResult_t collective(const Request& request, void (*kernel)(Communicator&, const Collective&)) {
  return enqueue(request, [kernel](const Checked& call) { call.add_collective(kernel); });
}

}  // namespace

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective({__func__, handle, stream, input, output, count, type, op}, reduce);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return collective({__func__, handle, stream, input, output, count, type, op, root}, reduce);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t handle, cudaStream_t stream) {
  return collective({__func__, handle, stream, input, output, count, type, op}, reduce_scatter);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t handle,
                           cudaStream_t stream) {
  return collective({__func__, handle, stream, input, output, count, type}, all_gather);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective({__func__, handle, stream, input, output, count, type, {}, root}, broadcast);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
                       cudaStream_t stream) {
  return collective({__func__, handle, stream, buffer, buffer, count, type, {}, root}, broadcast);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return enqueue({__func__, handle, stream, input, nullptr, count, type, {}, {}, peer},
                 [peer](const Checked& call) { call.add_send(peer); });
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return enqueue({__func__, handle, stream, nullptr, output, count, type, {}, {}, peer},
                 [peer](const Checked& call) { call.add_receive(peer); });
}

// NCCL makes the next three of sends and receives too.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t handle,
                          cudaStream_t stream) {
  return enqueue({__func__, handle, stream, input, output, count, type}, [](const Checked& call) {
    for (int peer = 0; peer < call.size(); ++peer) {
      call.add_send(peer, peer);
      call.add_receive(peer, peer);
    }
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return enqueue({__func__, handle, stream, input, output, count, type, {}, root}, [root](const Checked& call) {
    call.add_send(root);
    for (int peer = 0; call.is_root() && peer < call.size(); ++peer) call.add_receive(peer, peer);
  });
}

ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                         ncclComm_t handle, cudaStream_t stream) {
  return enqueue({__func__, handle, stream, input, output, count, type, {}, root}, [root](const Checked& call) {
    for (int peer = 0; call.is_root() && peer < call.size(); ++peer) call.add_send(peer, peer);
    call.add_receive(root);
  });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle) {
  record_call(__func__, {{"comm", handle}, {"dtype", type}, {"on_device", residence == ncclScalarDevice}});
  return nccl_call([&] {
    const auto communicator = Communicator::of(handle, "ncclRedOpCreatePreMulSum");
    communicator->require_ready();
    *op = static_cast<ncclRedOp_t>(next_user_op++);
    std::lock_guard lock(communicator->tables_mutex);
    communicator->reductions[*op] = Reduction(scalar, residence, type);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t handle) {
  record_call(__func__, {{"comm", handle}, {"op", op}});
  return nccl_call([&] {
    const auto communicator = Communicator::of(handle, "ncclRedOpDestroy");
    std::lock_guard lock(communicator->tables_mutex);
    check(communicator->reductions.erase(op), ncclInvalidArgument,
          "ncclRedOpDestroy : operator unknown to this communicator.");
  });
}

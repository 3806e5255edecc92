#include "group.h"

#include <algorithm>
#include <cstring>
#include <future>

#include "../cuda/capture.h"
#include "../cuda/journal.h"

namespace stand_in {
namespace {

// A group's operations on one communicator. They become one kernel.
struct Batch {
  CommunicatorPointer communicator;
  std::vector<Stream*> streams;
  std::vector<Job> collectives;
  std::vector<Transfer> messages, sent_to_self, received_from_self;
};

struct Group {
  std::vector<CommunicatorPointer> communicators;
  std::vector<Batch> batches;
  std::vector<Job> tasks, endings;
  bool blocking = true;
  ncclResult_t first_error = ncclSuccess;
};

thread_local int depth = 0;
thread_local Group open_group;

void involve(const CommunicatorPointer& communicator) {
  auto& involved = open_group.communicators;
  check(involved.empty() || open_group.blocking == communicator->blocking, ncclInvalidArgument,
        "Blocking and nonblocking communicators are not allowed in the same group.");
  open_group.blocking = communicator->blocking;
  if (std::ranges::find(involved, communicator) == involved.end()) involved.push_back(communicator);
}

void run_together(const std::vector<Job>& jobs) {
  if (jobs.size() == 1) return jobs[0]();
  std::vector<std::future<void>> futures;
  for (const Job& job : jobs) futures.push_back(std::async(std::launch::async, job));
  for (auto& future : futures) future.get();
}

void connect(const Batch& batch) {
  Communicator& communicator = *batch.communicator;
  std::set<Communicator::Route> routes;
  for (const Transfer& message : batch.messages) {
    routes.insert({message.peer, message.outgoing ? Note::kConnectSend : Note::kConnectReceive});
  }
  for (int peer = 0; peer < communicator.size && !batch.collectives.empty(); ++peer) {
    if (peer != communicator.rank) routes.insert({peer, Note::kConnectCollectives});
  }
  communicator.connect(routes);
}

void run_kernel(const Batch& batch) {
  for (const Job& collective : batch.collectives) collective();
  for (size_t index = 0; index < batch.sent_to_self.size(); ++index) {
    const Transfer &sent = batch.sent_to_self[index], &received = batch.received_from_self[index];
    if (const size_t bytes = std::min(sent.bytes, received.bytes)) std::memmove(received.data, sent.data, bytes);
  }
  batch.communicator->wire.exchange(kMessages, batch.messages);
}

// The kernel follows all the streams that were named, and they all follow it.
void launch(const Batch& batch) {
  check(batch.sent_to_self.size() == batch.received_from_self.size(), ncclInvalidUsage,
        "Trying to send to or receive from self without the matching call");
  Stream& first = *batch.streams[0];
  const bool persistent = capture_id(first) && batch.communicator->size > 1;
  const auto reference = persistent ? batch.communicator->graph_reference() : nullptr;
  for (Stream* stream : batch.streams) wait_for(first, mark_end(*stream));
  issue(first, [batch = std::make_shared<const Batch>(batch), reference](Stream& target) {
    batch->communicator->launch(target, [batch] { run_kernel(*batch); });
  });
  for (Stream* stream : batch.streams) wait_for(*stream, mark_end(first));
}

ncclResult_t run(const Group& group) {
  const ncclResult_t result = nccl_call([&] {
    for (const auto& communicator : group.communicators) communicator->require_handle("ncclGroupEnd");
    std::vector<Job> jobs = group.tasks;
    for (const Batch& batch : group.batches) jobs.push_back([&batch] { connect(batch); });
    run_together(jobs);
    for (const Batch& batch : group.batches) launch(batch);
  });
  for (const auto& communicator : group.communicators) {
    if (!group.blocking) communicator->call_result = result;
    communicator->leave();
  }
  return result;
}

ncclResult_t end_group() {
  if (--depth) return ncclSuccess;
  Group group = std::exchange(open_group, {});
  if (group.first_error != ncclSuccess) return group.first_error;
  for (const auto& communicator : group.communicators) communicator->enter();
  if (group.blocking || !group.endings.empty()) {
    const ncclResult_t result = run(group);
    run_together(group.endings);
    return result;
  }
  for (const auto& communicator : group.communicators) communicator->call_result = ncclInProgress;
  start_thread("nccl-group", [group = std::move(group)] { run(group); });
  return ncclInProgress;
}

}  // namespace

ncclResult_t grouped_call(const std::function<void()>& body) {
  ++depth;
  const ncclResult_t result = nccl_call(body);
  if (open_group.first_error == ncclSuccess) open_group.first_error = result;
  const ncclResult_t ended = end_group();
  return result == ncclSuccess ? ended : result;
}

void add_operation(const CommunicatorPointer& communicator, Operation operation) {
  involve(communicator);
  auto& batches = open_group.batches;
  auto batch = std::ranges::find(batches, communicator, &Batch::communicator);
  if (batch == batches.end()) batch = batches.insert(batch, {communicator, {operation.stream}, {}, {}, {}, {}});
  check(capture_id(*operation.stream) == capture_id(*batch->streams[0]), ncclInvalidUsage,
        "Streams given to a communicator within a NCCL group must either be all uncaptured or all captured by the "
        "same graph.");
  if (!std::ranges::count(batch->streams, operation.stream)) batch->streams.push_back(operation.stream);
  const Transfer& message = operation.message;
  if (operation.collective) {
    batch->collectives.push_back(std::move(operation.collective));
  } else if (message.peer != communicator->rank) {
    batch->messages.push_back(message);
  } else {
    (message.outgoing ? batch->sent_to_self : batch->received_from_self).push_back(message);
  }
}

void add_task(const CommunicatorPointer& communicator, Job task) {
  involve(communicator);
  open_group.tasks.push_back(std::move(task));
}

bool is_dry_run() {
  static const bool is_dry = setting("C10DPLUG_STAND_IN_DRY_RUN", 0);
  return is_dry;
}

void add_ending(Job ending) { open_group.endings.push_back(std::move(ending)); }

}  // namespace stand_in

using namespace stand_in;

ncclResult_t ncclGroupStart() {
  if (!is_dry_run()) record_call(__func__, {});
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!is_dry_run()) record_call(__func__, {});
  const ncclResult_t result = nccl_call([] { check(depth, ncclInvalidUsage, "ncclGroupEnd: not in a group call."); });
  return result == ncclSuccess ? end_group() : result;
}

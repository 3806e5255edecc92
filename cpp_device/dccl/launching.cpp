#include "dccl/launching.h"

#include "dccl/errors.h"

namespace dccl {
namespace {

// The operations of one communicator in a group.
struct Batch {
  std::shared_ptr<Communicator> communicator;
  std::vector<demo::Stream*> streams;
  std::vector<Operation> operations;
};

thread_local int open_groups = 0;
thread_local std::vector<Batch> batches;

void run_operations(Communicator& communicator, const std::vector<Operation>& operations) {
  std::vector<Transfer> messages;
  for (const Operation& operation : operations) {
    if (operation.message) messages.push_back(*operation.message);
  }
  communicator.messages.exchange(messages);
  for (const Operation& operation : operations) {
    if (operation.collective) operation.collective();
  }
}

// A batch is one kernel. It follows all of its callers' streams, and they follow it.
void launch_batch(Batch batch, Place place) {
  Communicator& communicator = *batch.communicator;
  bool skips_wait = communicator.fault.is("no_wait", place), skips_join = communicator.fault.is("wrong_event", place);
  demo::Stream* own = skips_wait || skips_join ? demo::reserved_stream(communicator.device) : batch.streams[0];
  if (!skips_wait) {
    for (demo::Stream* stream : batch.streams) demo::wait_stream(own, stream);
  }
  communicator.launch(own, [&communicator, all = std::move(batch.operations)] { run_operations(communicator, all); });
  for (demo::Stream* stream : batch.streams) demo::wait_event(stream, demo::record(skips_join ? stream : own));
}

}  // namespace

void enqueue(Communicator& communicator, dcclStream_t handle, Operation operation) {
  auto* stream = handle ? static_cast<demo::Stream*>(handle) : demo::stream_at(communicator.device, 0);
  require(demo::device_of(stream) == communicator.device, "the stream is not of the communicator's device");
  if (dcclResult_t error = communicator.async_error()) throw Error(error, "an earlier operation has failed");
  if (communicator.is_dry) return;
  auto shared = communicator.shared_from_this();
  if (open_groups == 0) return launch_batch({shared, {stream}, {operation}}, operation.place);
  auto batch = std::ranges::find(batches, shared, &Batch::communicator);
  if (batch == batches.end()) batch = batches.insert(batch, {shared, {}, {}});
  if (!std::ranges::count(batch->streams, stream)) batch->streams.push_back(stream);
  batch->operations.push_back(std::move(operation));
}

}  // namespace dccl

dcclResult_t dcclGroupStart() {
  ++dccl::open_groups;
  return dcclSuccess;
}

dcclResult_t dcclGroupEnd() {
  return dccl::status_of([] {
    if (dccl::open_groups == 0) throw dccl::Error(dcclInvalidUsage, "this thread has no open group");
    if (--dccl::open_groups > 0) return;
    for (dccl::Batch& batch : std::exchange(dccl::batches, {})) {
      dccl::Place place = dccl::place_of_group(batch.operations[0].place);
      dccl::launch_batch(std::move(batch), place);
    }
  });
}

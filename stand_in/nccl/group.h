// ncclGroupStart and ncclGroupEnd. A call outside a group is a group of one.
#pragma once

#include "communicator.h"

namespace stand_in {

struct Operation {
  Stream* stream;
  Job collective;    // Empty for a send or a receive,
  Transfer message;  // which has this instead.
};

// The body of a function that can be part of a group. Only within it may the three below be called.
ncclResult_t grouped_call(const std::function<void()>& body);

void add_operation(const CommunicatorPointer& communicator, Operation operation);
// Work for the host. It blocks the caller if the communicator does.
void add_task(const CommunicatorPointer& communicator, Job task);
// Ending a communicator always blocks.
void add_ending(Job ending);

// For timing the host: no operation is checked, recorded or run.
bool is_dry_run();

}  // namespace stand_in

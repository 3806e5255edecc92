// Stream capture and its rules. All that the program puts on a stream passes through here.
#pragma once

#include "graph.h"

namespace stand_in {

struct Capture;

// What an event holds: a position of a stream, or nodes of a capture.
struct Mark {
  Position position;
  std::shared_ptr<Capture> capture;
  Nodes nodes;
};

// CUDA does not document it. It is about this on the GPUs of recent years.
constexpr uint64_t kLaunchQueueDepth = 1024;

// Outside a capture, it blocks while the stream's launch queue is full.
void issue(Stream& stream, Command command);
// Issues a job that cannot block.
void issue_job(Stream& stream, Job job);
Mark mark_end(Stream& stream);
void wait_for(Stream& stream, const Mark& mark);

// Zero if the stream is not being captured.
unsigned long long capture_id(Stream& stream);

// Each of these invalidates the captures that forbid the call, and throws.
void forbid_during_capture_of(Stream& stream);
void forbid_during_capture_on(int device);
void forbid_if_captured(const Mark& mark);
// For "potentially unsafe" calls, which the capture modes govern: see cudaThreadExchangeStreamCaptureMode.
void forbid_by_capture_mode();

}  // namespace stand_in

// A queue of jobs that run in order, behind the host.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace stand_in {

using Job = std::function<void()>;
class Stream;

// The point at which a stream has finished its first `jobs`. The default one has always been reached.
struct Position {
  Stream* stream = nullptr;
  uint64_t jobs = 0;

  bool reached() const;
  void wait() const;
};

// Never freed, so a Position stays valid. Its thread starts with the first job that has to queue.
class Stream {
 public:
  explicit Stream(int device, int priority = 0) : device(device), priority(priority) {}

  // For a job that may block.
  void enqueue(Job job);
  // Runs the job on this thread, as a very fast GPU would, unless there is work ahead of it.
  bool run_if_idle(const Job& job);
  void submit(Job job);
  // Later jobs start only when `position` has been reached.
  void follow(Position position);
  Position end();
  // Blocks the host while `depth` jobs or more are unfinished.
  void wait_for_room(uint64_t depth);
  // Where a graph that is launched on this stream runs one of its branches.
  Stream& branch(size_t index);

  const int device, priority;

 private:
  friend Position;
  void serve();
  void finish_job();

  std::mutex mutex_;
  std::condition_variable runnable_, progressed_;
  std::deque<Job> queue_;
  uint64_t submitted_ = 0, finished_ = 0;
  bool running_ = false, has_thread_ = false;
  std::vector<Stream*> branches_;
};

// A detached thread that leaves signals to the program's own.
void start_thread(const char* name, Job body);

}  // namespace stand_in

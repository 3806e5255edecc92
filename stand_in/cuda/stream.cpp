#include "stream.h"

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace stand_in {

bool Position::reached() const {
  if (!stream) return true;
  std::lock_guard lock(stream->mutex_);
  return stream->finished_ >= jobs;
}

void Position::wait() const {
  if (!stream) return;
  std::unique_lock lock(stream->mutex_);
  stream->progressed_.wait(lock, [this] { return stream->finished_ >= jobs; });
}

void Stream::enqueue(Job job) {
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(job));
    ++submitted_;
    if (!std::exchange(has_thread_, true)) start_thread("cuda-stream", [this] { serve(); });
  }
  runnable_.notify_one();
}

bool Stream::run_if_idle(const Job& job) {
  {
    std::lock_guard lock(mutex_);
    if (finished_ != submitted_) return false;
    ++submitted_;
    running_ = true;
  }
  try {
    job();
  } catch (...) {
    finish_job();
    throw;
  }
  finish_job();
  return true;
}

void Stream::submit(Job job) {
  if (!run_if_idle(job)) enqueue(std::move(job));
}

void Stream::follow(Position position) {
  if (position.stream != this && !position.reached()) enqueue([position] { position.wait(); });
}

Position Stream::end() {
  std::lock_guard lock(mutex_);
  return {this, submitted_};
}

void Stream::wait_for_room(uint64_t depth) {
  std::unique_lock lock(mutex_);
  progressed_.wait(lock, [&] { return submitted_ - finished_ < depth; });
}

Stream& Stream::branch(size_t index) {
  std::lock_guard lock(mutex_);
  while (branches_.size() <= index) branches_.push_back(new Stream(device));
  return *branches_[index];
}

void Stream::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    runnable_.wait(lock, [this] { return !running_ && !queue_.empty(); });
    Job job = std::move(queue_.front());
    queue_.pop_front();
    running_ = true;
    lock.unlock();
    job();
    job = nullptr;  // What it holds is released before anyone sees it finished.
    finish_job();
  }
}

void Stream::finish_job() {
  std::unique_lock lock(mutex_);
  running_ = false;
  ++finished_;
  const bool more = !queue_.empty();
  lock.unlock();
  progressed_.notify_all();
  if (more) runnable_.notify_one();
}

void start_thread(const char* name, Job body) {
  sigset_t all, previous;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);  // So that faulthandler still reports a stray pointer.
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

}  // namespace stand_in

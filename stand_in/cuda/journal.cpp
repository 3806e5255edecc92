#include "journal.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>

namespace stand_in {
namespace {

constexpr size_t kKept = 10'000;  // So that a long run does not look like a leak.

class Lines {
 public:
  void add(std::string line) {
    std::lock_guard lock(mutex_);
    if (lines_.size() == kKept) lines_.pop_front();
    lines_.push_back(std::move(line));
  }

  // Valid until this thread reads again.
  const char* read() {
    thread_local std::string text;
    std::lock_guard lock(mutex_);
    text.clear();
    for (const auto& line : lines_) text += line + '\n';
    return text.c_str();
  }

  void clear() {
    std::lock_guard lock(mutex_);
    lines_.clear();
  }

 private:
  std::mutex mutex_;
  std::deque<std::string> lines_;
};

// Here and elsewhere, state is never destroyed: torch's threads and destructors call in while the process exits.
auto& calls = *new Lines;
auto& violations = *new Lines;

}  // namespace

void record_call(const char* function, std::vector<Argument> arguments) {
  std::string line = function;
  for (const auto& [name, value] : arguments) line += std::string(" ") + name + '=' + std::to_string(value);
  static const bool traced = setting("C10DPLUG_STAND_IN_TRACE", 0);
  if (traced) say(line);
  calls.add(std::move(line));
}

void record_violation(const std::string& text) {
  say("violation: " + text);
  violations.add(text);
}

void say(const std::string& text) { std::fprintf(stderr, "[CUDA stand-in, process %d] %s\n", getpid(), text.c_str()); }

long setting(const char* name, long otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? std::atol(value) : otherwise;
}

}  // namespace stand_in

extern "C" const char* stand_in_calls() { return stand_in::calls.read(); }
extern "C" void stand_in_forget_calls() { stand_in::calls.clear(); }
extern "C" const char* stand_in_violations() { return stand_in::violations.read(); }

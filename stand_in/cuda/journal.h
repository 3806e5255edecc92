// What happened in this process, for python/cuda_stand_in.py to read.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stand_in {

struct Argument {
  template <class Value>
  Argument(const char* name, Value value) : name(name), value(static_cast<int64_t>(value)) {}
  template <class Pointee>
  Argument(const char* name, Pointee* pointer) : name(name), value(reinterpret_cast<intptr_t>(pointer)) {}

  const char* name;
  int64_t value;
};

void record_call(const char* function, std::vector<Argument> arguments);

// The program did what NVIDIA's documents forbid or leave undefined. It is printed too.
void record_violation(const std::string& text);

void say(const std::string& text);

// An integer variable of the environment.
long setting(const char* name, long otherwise);

}  // namespace stand_in

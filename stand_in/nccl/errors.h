// How a call of NCCL fails.
#pragma once

#include <nccl.h>

#include <functional>
#include <string>

namespace stand_in {

// Thrown inside the stand-in. The text becomes that of ncclGetLastError.
struct NcclError {
  ncclResult_t result;
  std::string text;
};

inline void check(bool condition, ncclResult_t result, const std::string& text) {
  if (!condition) throw NcclError{result, text};
}

// The body of a function of NCCL, or of one of its threads.
ncclResult_t nccl_call(const std::function<void()>& body);

}  // namespace stand_in

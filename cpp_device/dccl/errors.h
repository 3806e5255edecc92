// Inside the library errors are exceptions. At its edge they become statuses.
#pragma once

#include <stdexcept>
#include <string>

#include "dccl/dccl.h"

namespace dccl {

struct Error : std::runtime_error {
  Error(dcclResult_t status, const std::string& cause) : std::runtime_error(cause), status(status) {}
  dcclResult_t status;
};

inline thread_local std::string last_error;

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw Error(dcclInvalidArgument, otherwise);
}

template <class Body>
dcclResult_t status_of(Body body) {
  try {
    body();
    return dcclSuccess;
  } catch (const std::exception& error) {
    last_error = error.what();
    auto* own = dynamic_cast<const Error*>(&error);
    return own ? own->status : dcclUnhandledDeviceError;
  }
}

}  // namespace dccl

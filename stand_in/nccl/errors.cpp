#include "errors.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "../cuda/journal.h"

namespace stand_in {
namespace {

auto& mutex = *new std::mutex;
char last_error[1024];

ncclResult_t warn(const NcclError& error) {
  if (std::getenv("NCCL_DEBUG")) say("NCCL WARN " + error.text);
  std::lock_guard lock(mutex);
  std::snprintf(last_error, sizeof last_error, "%s", error.text.c_str());
  return error.result;
}

}  // namespace

ncclResult_t nccl_call(const std::function<void()>& body) {
  try {
    body();
    return ncclSuccess;
  } catch (const NcclError& error) {
    return warn(error);
  } catch (cudaError_t error) {
    return warn({ncclUnhandledCudaError, "Cuda failure " + std::to_string(error)});
  }
}

}  // namespace stand_in

const char* ncclGetLastError(ncclComm_t) { return stand_in::last_error; }

// NCCL's own texts, since programs match on them.
const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
    case ncclSystemError: return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
    case ncclInternalError: return "internal error - please report this issue to the NCCL developers";
    case ncclInvalidArgument: return "invalid argument (run with NCCL_DEBUG=WARN for details)";
    case ncclInvalidUsage: return "invalid usage (run with NCCL_DEBUG=WARN for details)";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInProgress: return "NCCL operation in progress";
    default: return "unknown result code";
  }
}

// The body of each function of NCCL that is not written here; see build.py.
extern "C" int stand_in_unmodelled_nccl(const char* function) {
  const std::string text = std::string(function) + " is not modelled";
  stand_in::say(text);
  return stand_in::warn({ncclInvalidUsage, text + " by the stand-in"});
}

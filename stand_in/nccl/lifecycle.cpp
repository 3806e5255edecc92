// NCCL's functions that make, ask about and end communicators.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>

#include "../cuda/context.h"
#include "../cuda/journal.h"
#include "group.h"

using namespace stand_in;

namespace {

bool blocks(const ncclConfig_t* config, bool without_config) {
  return setting("NCCL_COMM_BLOCKING", config ? config->blocking : without_config) != 0;
}

// The handle is given at once, so that the program can ask about a communicator that does not block, and abort it.
ncclResult_t init_rank(const char* function, ncclComm_t* handle, int size, const ncclUniqueId& id, int rank,
                       const ncclConfig_t* config) {
  return grouped_call([&] {
    check(handle, ncclInvalidArgument, "CommInitRank : newcomm argument is NULL");
    check(rank >= 0 && rank < size, ncclInvalidArgument,
          "Invalid rank requested : " + std::to_string(rank) + "/" + std::to_string(size));
    initialise();
    const int device = open_context();
    const auto made = Communicator::create(device, blocks(config, true));
    record_call(function,
                {{"comm", made->id}, {"size", size}, {"rank", rank}, {"device", device}, {"blocking", made->blocking}});
    *handle = made->handle();
    add_task(made, [=, name = std::string(id.internal, sizeof id.internal)] {
      try {
        made->join(name, rank, size);
      } catch (const NcclError&) {
        if (made->blocking) {
          *handle = nullptr;
          made->free_handle();
        }
        throw;
      }
    });
  });
}

// A child's handle is given only when it is connected.
void make_child(const CommunicatorPointer& parent, ncclComm_t* handle, const ncclConfig_t* config,
                std::function<void(Communicator&)> join) {
  *handle = nullptr;
  add_task(parent, [=, blocking = blocks(config, parent->blocking)] {
    const auto child = Communicator::create(parent->device, blocking);
    parent->adopt(child);
    try {
      join(*child);
    } catch (const NcclError&) {
      child->free_handle();
      throw;
    }
    parent->adopt(nullptr);
    std::atomic_ref<ncclComm_t>{*handle}.store(child->handle());
  });
}

CommunicatorPointer ready(ncclComm_t handle, const char* function) {
  auto communicator = Communicator::of(handle, function);
  communicator->require_ready();
  return communicator;
}

void join_colour(Communicator& parent, Communicator& child, const std::string& name, int colour, int key) {
  const std::vector<Note> choices = parent.gather({Note::kSplit, colour, key});
  int rank = 0, size = 0;
  for (int peer = 0; peer < parent.size; ++peer) {
    if (choices[peer].first != colour) continue;
    ++size;
    rank += std::pair<int64_t, int>(choices[peer].second, peer) < std::pair<int64_t, int>(key, parent.rank);
  }
  child.join(name, rank, size);
}

void wait_until_unused(Communicator& communicator) {
  communicator.wait_for_kernels();
  communicator.wait_for_graphs();
}

ncclResult_t end(const char* function, ncclComm_t handle, bool aborts) {
  record_call(function, {{"comm", handle}});
  if (!handle) return ncclSuccess;
  return grouped_call([&] {
    const auto communicator = Communicator::of(handle, function);
    if (communicator->blocking && communicator->calls_inside()) {
      record_violation(std::string(function) + " on communicator " + std::to_string(communicator->id) +
                       " while another thread is inside a blocking call on it");
    }
    if (aborts) communicator->interrupt();  // At once: a group may end communicators that wait for each other.
    communicator->require_ready();
    add_ending([communicator] {
      communicator->wait_until_left();
      wait_until_unused(*communicator);
      communicator->free_handle();
      communicator->wire.close();
    });
  });
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call([&] {
    check(id, ncclInvalidArgument, "GetUniqueId : out argument is NULL");
    std::random_device random;
    *id = {};
    std::snprintf(id->internal, sizeof id->internal, "%08x%08x%08x", random(), random(), random());
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return init_rank(__func__, handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return init_rank(__func__, handle, size, id, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* handle, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return init_rank(__func__, handle, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int colour, int key, ncclComm_t* child_handle, ncclConfig_t* config) {
  record_call(__func__, {{"comm", handle}, {"color", colour}, {"key", key}});
  return grouped_call([&] {
    const auto parent = ready(handle, "ncclCommSplit");
    check(child_handle, ncclInvalidArgument, "CommSplit : newcomm argument is NULL");
    const std::string name = parent->name + "/split " + std::to_string(++parent->splits) + "/" + std::to_string(colour);
    if (colour == NCCL_SPLIT_NOCOLOR) {
      *child_handle = nullptr;
      add_task(parent, [=] { parent->gather({Note::kSplit, colour, key}); });
      return;
    }
    make_child(parent, child_handle, config,
               [=](Communicator& child) { join_colour(*parent, child, name, colour, key); });
  });
}

// Only the ranks that stay call it.
ncclResult_t ncclCommShrink(ncclComm_t handle, int* excluded_ranks, int excluded_count, ncclComm_t* child_handle,
                            ncclConfig_t* config, int flags) {
  record_call(__func__, {{"comm", handle}, {"excluded", excluded_count}, {"flags", flags}});
  return grouped_call([&] {
    const auto parent = Communicator::of(handle, "ncclCommShrink");
    check(child_handle && excluded_ranks && excluded_count > 0, ncclInvalidArgument, "CommShrink : invalid argument");
    const std::set<int> excluded(excluded_ranks, excluded_ranks + excluded_count);
    check(!excluded.contains(parent->rank), ncclInvalidArgument, "CommShrink : this rank is excluded");
    if (flags & NCCL_SHRINK_ABORT) parent->wire.interrupt();
    parent->require_ready();
    std::string name = parent->name + "/without";
    for (int rank : excluded) name += " " + std::to_string(rank);
    const int rank = parent->rank - std::distance(excluded.begin(), excluded.lower_bound(parent->rank));
    const int size = parent->size - excluded.size();
    make_child(parent, child_handle, config, [=](Communicator& child) { child.join(name, rank, size); });
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  record_call(__func__, {{"comm", handle}});
  if (!handle) return ncclSuccess;
  return grouped_call([&] {
    const auto communicator = ready(handle, "ncclCommFinalize");
    check(!communicator->finalized.exchange(true), ncclInvalidArgument, "the communicator is finalized already");
    add_task(communicator, [communicator] { wait_until_unused(*communicator); });
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags) {
  record_call(__func__, {{"comm", handle}});
  if (!handle) return ncclSuccess;
  return grouped_call([&] {
    const auto communicator = Communicator::of(handle, "ncclCommRevoke");
    check(!flags && !communicator->finalized.exchange(true), ncclInvalidArgument, "the communicator cannot be revoked");
    communicator->revoked = true;
    communicator->interrupt();
    add_task(communicator, [communicator] { communicator->wait_for_kernels(); });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) { return end(__func__, handle, false); }
ncclResult_t ncclCommAbort(ncclComm_t handle) { return end(__func__, handle, true); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* result) {
  return nccl_call([&] {
    const auto communicator = Communicator::of(handle, "ncclCommGetAsyncError");
    *result = communicator->call_result;
    if (*result == ncclSuccess) *result = communicator->kernel_result;
  });
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int* size) {
  return nccl_call([&] { *size = ready(handle, "ncclCommCount")->size; });
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  return nccl_call([&] { *rank = ready(handle, "ncclCommUserRank")->rank; });
}

ncclResult_t ncclCommCuDevice(const ncclComm_t handle, int* device) {
  return nccl_call([&] { *device = ready(handle, "ncclCommCuDevice")->device; });
}

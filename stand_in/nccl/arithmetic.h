// Reductions as NCCL computes them: hostToDevRedOp in its enqueue.cc, and device/reduce_kernel.h.
#pragma once

#include <nccl.h>

#include <cstdint>

namespace stand_in {

size_t size_of(ncclDataType_t type);

class Reduction {
 public:
  Reduction() = default;
  // One of NCCL's own operators.
  Reduction(ncclRedOp_t op, ncclDataType_t type, int ranks);
  // What ncclRedOpCreatePreMulSum makes. A scalar on the device is read when the kernel runs.
  Reduction(const void* scalar, ncclScalarResidence_t residence, ncclDataType_t type);

  // The three stages: on each rank's own input, between two ranks' data, and on the result.
  void prepare(char* data, size_t count) const;
  void combine(char* accumulated, const char* other, size_t count) const;
  void finish(char* data, size_t count) const;

  ncclDataType_t type() const { return type_; }

 private:
  ncclRedOp_t op_ = ncclSum;
  ncclDataType_t type_ = ncclInt8;
  bool multiplies_ = false;
  uint64_t factor_bits_ = 0;
  const void* factor_on_device_ = nullptr;
  int divisor_ = 1;
};

}  // namespace stand_in

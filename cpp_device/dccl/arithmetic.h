// The library's data types and reductions.
#pragma once

#include "dccl/dccl.h"

namespace dccl {

size_t size_of(dcclDataType_t type);
// `blocks` has `count` elements from each rank. They are combined in rank order, so all ranks get the same bits.
void reduce_blocks(void* output, const void* blocks, size_t count, int ranks, dcclDataType_t type, dcclRedOp_t op);

}  // namespace dccl

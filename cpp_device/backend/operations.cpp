// The backend's operations, as calls of the library. What is not reduced travels as bytes.
#include "backend/backend.h"
#include "backend/work.h"

namespace demo {
namespace {

dcclDataType_t library_type(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kChar: return dcclInt8;
    case at::kByte: return dcclUint8;
    case at::kInt: return dcclInt32;
    case at::kLong: return dcclInt64;
    case at::kHalf: return dcclFloat16;
    case at::kFloat: return dcclFloat32;
    case at::kDouble: return dcclFloat64;
    case at::kBFloat16: return dcclBfloat16;
    default: C10_THROW_ERROR(TypeError, c10::str("dccl does not reduce ", tensor.scalar_type()));
  }
}

dcclRedOp_t library_op(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return dcclSum;
    case c10d::ReduceOp::PRODUCT: return dcclProd;
    case c10d::ReduceOp::MAX: return dcclMax;
    case c10d::ReduceOp::MIN: return dcclMin;
    case c10d::ReduceOp::AVG: return dcclAvg;
    default: C10_THROW_ERROR(ValueError, "dccl reduces only with SUM, PRODUCT, MAX, MIN and AVG");
  }
}

template <class T>
T& only(std::vector<T>& values) {
  TORCH_CHECK_VALUE(values.size() == 1, "expected one tensor, not ", values.size());
  return values[0];
}

void check_blocks(const at::Tensor& whole, const at::Tensor& block, int count) {
  TORCH_CHECK_TYPE(whole.dtype() == block.dtype(), "the input and the output differ in dtype");
  TORCH_CHECK_VALUE(whole.numel() == block.numel() * count, "expected ", block.numel() * count, " elements, not ",
                    whole.numel());
}

dccl::Place place_of(dccl::Place function, const at::Tensor& reduced) {
  return dccl::place_of_reduction(function, reduced.nbytes(), library_type(reduced));
}

// Makes `count` calls as one group of the library, up to the first that fails.
dcclResult_t grouped(size_t count, c10::function_ref<dcclResult_t(size_t)> call) {
  dcclResult_t status = dcclGroupStart();
  for (size_t i = 0; i < count && status == dcclSuccess; ++i) status = call(i);
  dcclResult_t ending = dcclGroupEnd();
  return status == dcclSuccess ? ending : status;
}

}  // namespace

auto ProcessGroupDCCL::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) -> WorkPtr {
  at::Tensor& tensor = only(tensors);
  return enqueue({place_of("AllReduce", tensor), {}, tensors}, options.asyncOp, [&](dcclStream_t stream) {
    return dcclAllReduce(tensor.data_ptr(), tensor.data_ptr(), tensor.numel(), library_type(tensor),
                         library_op(options.reduceOp), communicator_, stream);
  });
}

auto ProcessGroupDCCL::reduce(Tensors& tensors, const c10d::ReduceOptions& options) -> WorkPtr {
  at::Tensor& tensor = only(tensors);
  return enqueue({place_of("Reduce", tensor), {}, tensors}, options.asyncOp, [&](dcclStream_t stream) {
    return dcclReduce(tensor.data_ptr(), tensor.data_ptr(), tensor.numel(), library_type(tensor),
                      library_op(options.reduceOp), options.rootRank, communicator_, stream);
  });
}

auto ProcessGroupDCCL::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) -> WorkPtr {
  at::Tensor& tensor = only(tensors);
  return enqueue({"Broadcast", {}, tensors}, options.asyncOp, [&](dcclStream_t stream) {
    return dcclBroadcast(tensor.data_ptr(), tensor.data_ptr(), tensor.nbytes(), dcclUint8, options.rootRank,
                         communicator_, stream);
  });
}

auto ProcessGroupDCCL::allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options)
    -> WorkPtr {
  at::Tensor& input = only(inputs);
  Tensors& blocks = only(outputs);
  TORCH_CHECK_VALUE(std::ssize(blocks) == size_, "expected an output for each of ", size_, " ranks");
  check_blocks(blocks[rank_], input, 1);
  return enqueue({"AllGather", inputs, blocks}, options.asyncOp, [&](dcclStream_t stream) {
    return grouped(size_, [&](size_t root) {
      return dcclBroadcast(input.data_ptr(), blocks[root].data_ptr(), blocks[root].nbytes(), dcclUint8, root,
                           communicator_, stream);
    });
  });
}

auto ProcessGroupDCCL::_allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options)
    -> WorkPtr {
  check_blocks(output, input, size_);
  return enqueue({"AllGather", {input}, {output}}, options.asyncOp, [&](dcclStream_t stream) {
    return dcclAllGather(input.data_ptr(), output.data_ptr(), input.nbytes(), dcclUint8, communicator_, stream);
  });
}

auto ProcessGroupDCCL::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                            const c10d::ReduceScatterOptions& options) -> WorkPtr {
  check_blocks(input, output, size_);
  return enqueue({place_of("ReduceScatter", output), {input}, {output}}, options.asyncOp, [&](dcclStream_t stream) {
    return dcclReduceScatter(input.data_ptr(), output.data_ptr(), output.numel(), library_type(output),
                             library_op(options.reduceOp), communicator_, stream);
  });
}

// In these three, whatever can throw comes before the library's group is opened.
auto ProcessGroupDCCL::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options)
    -> WorkPtr {
  dcclRedOp_t op = library_op(options.reduceOp);
  std::ranges::for_each(tensors, library_type);
  return enqueue({dccl::kCoalesced, {}, tensors}, options.asyncOp, [&](dcclStream_t stream) {
    return grouped(tensors.size(), [&](size_t i) {
      return dcclAllReduce(tensors[i].data_ptr(), tensors[i].data_ptr(), tensors[i].numel(), library_type(tensors[i]),
                           op, communicator_, stream);
    });
  });
}

auto ProcessGroupDCCL::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::AllgatherOptions& options) -> WorkPtr {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "expected an output for each input");
  for (size_t i = 0; i < inputs.size(); ++i) check_blocks(outputs[i], inputs[i], size_);
  return enqueue({dccl::kCoalesced, inputs, outputs}, options.asyncOp, [&](dcclStream_t stream) {
    return grouped(inputs.size(), [&](size_t i) {
      return dcclAllGather(inputs[i].data_ptr(), outputs[i].data_ptr(), inputs[i].nbytes(), dcclUint8, communicator_,
                           stream);
    });
  });
}

auto ProcessGroupDCCL::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::ReduceScatterOptions& options) -> WorkPtr {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "expected an output for each input");
  for (size_t i = 0; i < inputs.size(); ++i) check_blocks(inputs[i], outputs[i], size_);
  dcclRedOp_t op = library_op(options.reduceOp);
  std::ranges::for_each(outputs, library_type);
  return enqueue({dccl::kCoalesced, inputs, outputs}, options.asyncOp, [&](dcclStream_t stream) {
    return grouped(inputs.size(), [&](size_t i) {
      return dcclReduceScatter(inputs[i].data_ptr(), outputs[i].data_ptr(), outputs[i].numel(),
                               library_type(outputs[i]), op, communicator_, stream);
    });
  });
}

// The tensor counts as an output, because a future orders streams only through the tensors in its value.
auto ProcessGroupDCCL::send(Tensors& tensors, int peer, int /*tag*/) -> WorkPtr {
  at::Tensor& tensor = only(tensors);
  return enqueue({"Send", {}, tensors}, true, [&](dcclStream_t stream) {
    return dcclSend(tensor.data_ptr(), tensor.nbytes(), dcclUint8, peer, communicator_, stream);
  });
}

auto ProcessGroupDCCL::recv(Tensors& tensors, int peer, int /*tag*/) -> WorkPtr {
  at::Tensor& tensor = only(tensors);
  return enqueue({"Recv", {}, tensors}, true, [&](dcclStream_t stream) {
    return dcclRecv(tensor.data_ptr(), tensor.nbytes(), dcclUint8, peer, communicator_, stream);
  });
}

auto ProcessGroupDCCL::barrier(const c10d::BarrierOptions&) -> WorkPtr {
  Tensors token = {at::zeros({1}, device_)};
  WorkPtr work = allreduce(token, {});
  if (work) static_cast<StreamWork&>(*work).is_barrier = true;
  return work;
}

}  // namespace demo

// All other operators borrow torch's CPU kernels. Elementwise ones and a few more are queued on the current stream, as
// a real device's are. The rest go through torch's fallback, which copies to the host and so waits for that stream.
#include <ATen/ExpandUtils.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>

#include <set>
#include <shared_mutex>

#include "extension/extension.h"

namespace demo {

at::Tensor host_view(const at::Tensor& tensor) {
  bool has_memory = tensor.numel() == 0 || tensor.storage().data();
  TORCH_CHECK(has_memory, "the tensor has elements, but its storage has been freed");
  void* memory = const_cast<void*>(tensor.const_data_ptr());
  at::Tensor view = at::from_blob(memory, tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void launch_on_views(Stream* stream, Kernel kernel) {
  // At the exit torch destroys its operators. So the running kernels finish first, and the others never start.
  static auto* const running = new std::shared_mutex;
  [[maybe_unused]] static const int stops_at_exit = std::atexit([] {
    if (!in_bad_fork()) running->lock();
  });
  launch(stream, [kernel = std::move(kernel)] {
    std::shared_lock lock(*running);
    c10::InferenceMode no_autograd;
    kernel();
  });
}

namespace {

using Arguments = torch::jit::Stack;

// With `out=`, these need one of the right shape, as torch gives them when it is left out.
const std::set<std::string> kAlsoQueued = {"aten::addmm", "aten::all",  "aten::amax",  "aten::amin",
                                           "aten::bmm",   "aten::cat",  "aten::fill_", "aten::mean",
                                           "aten::mm",    "aten::sum",  "aten::zero_"};

Arguments map_tensors(Arguments arguments, const std::function<at::Tensor(const at::Tensor&)>& change) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      argument = change(argument.toTensor());
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), change);
      argument = tensors;
    }
  }
  return arguments;
}

// A Python number arrives as a CPU tensor, with a flag that matters for the result's dtype.
at::Tensor copy_of_scalar(const at::Tensor& scalar) {
  at::Tensor copy = host_view(scalar).clone();
  if (scalar.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

at::Tensor run_on_host(const c10::OperatorHandle& op, Arguments arguments) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  return arguments.front().toTensor();
}

// Runs the operator on single elements. So a wrong dtype raises in the call, and does not break the device later.
at::ScalarType rehearse(const c10::OperatorHandle& op, const Arguments& arguments) {
  c10::InferenceMode no_autograd;
  Arguments small = map_tensors(arguments, [](const at::Tensor& tensor) {
    return tensor.is_cpu() ? copy_of_scalar(tensor) : at::ones(at::DimVector(tensor.dim(), 1), tensor.dtype());
  });
  if (op.schema().arguments().back().is_out()) small.back() = at::empty({0}, small.back().toTensor().dtype());
  return run_on_host(op, std::move(small)).scalar_type();
}

// The one device of the tensors, unless some have no elements or are on the host and more than a number.
std::optional<c10::Device> common_device(const Arguments& inputs) {
  std::optional<c10::Device> device;
  bool is_usual = true;
  map_tensors(inputs, [&](const at::Tensor& tensor) {
    if (tensor.is_cpu() && tensor.dim() == 0) return tensor;
    is_usual &= tensor.is_privateuseone() && tensor.numel() > 0 && device.value_or(tensor.device()) == tensor.device();
    device = tensor.device();
    return tensor;
  });
  return is_usual ? device : std::nullopt;
}

std::vector<int64_t> broadcast_shape(const Arguments& inputs) {
  std::vector<int64_t> shape;
  map_tensors(inputs, [&](const at::Tensor& tensor) {
    shape = at::infer_size(shape, tensor.sizes());
    return tensor;
  });
  return shape;
}

// Returns the operator's result, or nothing if it cannot be queued.
std::optional<at::Tensor> try_queueing(const c10::OperatorHandle& op, const Arguments& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  bool is_elementwise = op.hasTag(at::Tag::pointwise), has_out = schema.arguments().back().is_out();
  if (!is_elementwise && !kAlsoQueued.contains(schema.name())) return std::nullopt;
  if (schema.returns().size() != 1 || schema.returns()[0].type()->kind() != c10::TensorType::Kind) return std::nullopt;
  Arguments inputs(arguments.begin(), arguments.end() - has_out);
  std::optional<c10::Device> device = common_device(inputs);
  if (!device) return std::nullopt;

  at::Tensor result;
  if (schema.is_mutable()) {
    result = (has_out ? arguments.back() : arguments.front()).toTensor();
    if (is_elementwise && result.numel() == 0) result.resize_(broadcast_shape(inputs));
    bool fits = is_elementwise ? result.sizes() == broadcast_shape(inputs) : result.numel() > 0;
    if (!fits || result.device() != *device) return std::nullopt;
    rehearse(op, arguments);
  } else if (is_elementwise) {
    result = at::empty(broadcast_shape(inputs), at::TensorOptions(*device).dtype(rehearse(op, arguments)));
  } else {
    return std::nullopt;
  }

  Arguments views = map_tensors(arguments, [](const at::Tensor& tensor) {
    return tensor.is_cpu() ? copy_of_scalar(tensor) : host_view(tensor);
  });
  at::Tensor target = schema.is_mutable() ? at::Tensor() : host_view(result);
  launch_on_views(current_stream(device->index()), [op, views, target] {
    at::Tensor computed = run_on_host(op, views);
    if (target.defined()) target.copy_(computed);
  });
  return result;
}

void any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  size_t count = op.schema().arguments().size();
  if (auto result = try_queueing(op, torch::jit::last(*stack, count).vec())) {
    torch::jit::drop(*stack, count);
    stack->emplace_back(*result);
  } else {
    at::native::cpu_fallback(op, stack);
  }
}

void assert_async(const at::Tensor& condition, std::string_view message) {
  launch_on_views(current_stream(condition.device().index()),
                  [view = host_view(condition), text = std::string(message)] { TORCH_CHECK(view.is_nonzero(), text); });
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("_assert_async.msg", assert_async); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&any_operator>());
}

}  // namespace demo

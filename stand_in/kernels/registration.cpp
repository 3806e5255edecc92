// Puts the CPU's kernels in the place of ATen's CUDA kernels. This is the only source file of its library, since each
// file that includes ATen takes long to compile.
#include <ATen/ops/copy_native.h>
#include <torch/library.h>

#include "call.h"

namespace stand_in {
namespace {

// Their CUDA kernels launch nothing: they allocate, or copy through the runtime.
constexpr std::string_view kKeptPrefixes[] = {
    "aten::empty",       "aten::set_",           "aten::resize_",        "aten::_resize_output",
    "aten::is_set_to",   "aten::record_stream",  "aten::is_pinned",      "aten::_pin_memory",
    "aten::_to_sparse",  "aten::_local_scalar_dense", "aten::_efficientzerotensor",
};

// The other sparse operators that collectives and DDP use are made of dense ones.
constexpr const char* kSparseKernels[] = {"_coalesce", "add.out", "mul.out", "index_select"};

bool is_replaced(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || !op.hasSchema() || !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
    return false;
  }
  const auto is_view = [](const c10::Argument& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  return std::ranges::none_of(op.schema().returns(), is_view) &&
         std::ranges::none_of(kKeptPrefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
}

Stack pop_arguments(const c10::OperatorHandle& op, Stack* stack) {
  return torch::jit::pop(*stack, op.schema().arguments().size());
}

void dense_kernel(const c10::OperatorHandle& op, Stack* stack) {
  for (c10::IValue& output : Call(op, pop_arguments(op, stack)).run()) stack->push_back(std::move(output));
}

// Between devices, and to and from the host, torch's own code runs, with its waits and its care for pinned memory.
// So it does for plain bytes, which need no kernel.
void copy_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  at::Tensor target = arguments[0].toTensor();
  const at::Tensor source = arguments[1].toTensor();
  const bool is_memcpy = target.dtype() == at::kByte && source.dtype() == at::kByte && !target.is_neg() &&
                         !source.is_neg() && target.sizes() == source.sizes() && target.is_contiguous() &&
                         source.is_contiguous();
  if (target.device() == source.device() && !is_memcpy) return dense_kernel(op, stack);
  at::native::copy_(target, source, arguments[2].toBool());
  torch::jit::drop(*stack, 2);
}

// These go by way of the host, which has to learn the number of entries on a GPU too.
void sparse_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const PlainDispatch plain;
  const Stack arguments = pop_arguments(op, stack);
  Stack on_host;
  for (const c10::IValue& argument : arguments) {
    on_host.push_back(map_tensors(argument, [](const at::Tensor& tensor) { return tensor.cpu(); }));
  }
  op.callBoxed(on_host);
  const at::Tensor result = on_host[0].toTensor();
  if (op.operator_name().overload_name != "out") {
    stack->emplace_back(result.to(arguments[0].toTensor().device()));
    return;
  }
  const at::Tensor& out = arguments.back().toTensor();
  if (!out.is_sparse()) out.resize_(result.sizes());
  stack->emplace_back(out.copy_(result.to(out.device())));
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[maybe_unused]] const bool registered = [] {
  using torch::CppFunction;
  using c10::DispatchKey;
  IgnoreWarnings ignore;  // That kernels are being overridden.
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findOp(name); op && is_replaced(*op)) {
      library.impl(c10::toString(name).c_str(),
                   torch::dispatch(DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<dense_kernel>()));
    }
  }
  library.impl("copy_", torch::dispatch(DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<copy_kernel>()));
  for (const char* name : kSparseKernels) {
    library.impl(name, torch::dispatch(DispatchKey::SparseCUDA, CppFunction::makeFromBoxedFunction<sparse_kernel>()));
  }
  ExitGate::gate();
  return !std::atexit(ExitGate::close);
}();

}  // namespace
}  // namespace stand_in

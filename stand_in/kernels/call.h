// One call of a CUDA operator, done by the CPU's kernel in the order of the current stream.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <unistd.h>

#include <shared_mutex>

#include "../cuda/launch.h"
#include "mirror.h"

namespace stand_in {

using torch::jit::Stack;

// Keeps autograd, autocast and Python's modes, which have seen the call already, from seeing the CPU's.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                              c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

// Kernels that are still queued when the process exits must not run while ATen is being destroyed.
class ExitGate {
 public:
  static void run_unless_exiting(const std::function<void()>& kernel) {
    std::shared_lock lock(gate().mutex_);
    if (!gate().closed_) kernel();
  }

  static void close() {
    if (getpid() != gate().process_) return;  // A forked child has no streams.
    std::lock_guard lock(gate().mutex_);
    gate().closed_ = true;
  }

  static ExitGate& gate() {
    static auto& gate = *new ExitGate;
    return gate;
  }

 private:
  const pid_t process_ = getpid();
  std::shared_mutex mutex_;
  bool closed_ = false;
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), arguments_(std::move(arguments)), tensors_(tensors_in(arguments_)), guard_(common_device()),
        stream_(c10::cuda::getCurrentCUDAStream()) {
    replace_generators();
  }

  Stack run() {
    if (needs_a_kernel()) load_kernel(stream_, kernel_name());
    if (needs_the_data()) stream_.synchronize();
    const Stack mirrored = Mirror(Mirror::kSameMemory)(arguments_);
    Stack results;
    if (run_kernel_if_idle(stream_, [&] { results = on_cpu(op_, mirrored); })) return deliver(mirrored, results);
    return needs_the_data() ? deliver(mirrored, on_cpu(op_, mirrored)) : queue();
  }

 private:
  static Stack on_cpu(const c10::OperatorHandle& op, Stack stack) {
    op.callBoxed(stack);
    return stack;
  }

  c10::Device common_device() const {
    std::optional<c10::Device> common;
    const bool takes_indices = op_.schema().name().find("index") != std::string::npos;
    for (const c10::IValue& argument : arguments_) {
      if (argument.isDevice()) common = argument.toDevice();
    }
    for (const at::Tensor& tensor : tensors_) {
      if (tensor.is_cuda() && !common) common = tensor.device();
    }
    for (const at::Tensor& tensor : tensors_) {
      const bool may_be_on_host = !tensor.dim() || (takes_indices && !tensor.is_floating_point());
      TORCH_CHECK(tensor.device() == common || (tensor.is_cpu() && may_be_on_host),
                  "Expected all tensors to be on the same device, but found at least two devices, ", *common, " and ",
                  tensor.device(), "! (in ", op_.schema().name(), ")");
    }
    return common.value_or(c10::Device(c10::kCUDA));
  }

  // Numbers follow the CUDA generator's seed and offset, and leave the CPU's generator alone.
  void replace_generators() {
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const auto optional = op_.schema().arguments()[index].type()->cast<c10::OptionalType>();
      if (!optional || optional->getElementType()->kind() != c10::TypeKind::GeneratorType) continue;
      c10::IValue& argument = arguments_[index];
      at::Generator generator =
          argument.isNone() ? at::globalContext().defaultGenerator(stream_.device()) : argument.toGenerator();
      std::lock_guard lock(generator.mutex());
      static std::atomic<uint64_t> captured_draws = 0;
      uint64_t seed = ++captured_draws;
      if (c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None) {
        seed = c10::hash_combine(generator.current_seed(), generator.get_offset());
        generator.set_offset(generator.get_offset() + 4);
      }
      argument = at::detail::createCPUGenerator(seed);
    }
  }

  // Dense copies and zeroing are the driver's own.
  bool needs_a_kernel() const {
    if (tensors_.empty() || !tensors_[0].numel()) return false;
    const at::Tensor &first = tensors_[0], &last = tensors_.back();
    const bool moves_bytes = op_.schema().name() == "aten::copy_" || op_.schema().name() == "aten::zero_";
    return !moves_bytes || !first.is_non_overlapping_and_dense() || first.dtype() != last.dtype() ||
           first.sizes() != last.sizes() || first.strides() != last.strides();
  }

  // An operator shares its kernel with its in-place form, and has one for each dtype.
  std::string kernel_name() const {
    const std::string& name = op_.schema().name();
    return name.substr(0, name.find_last_not_of('_') + 1) + " " + c10::toString(tensors_[0].scalar_type());
  }

  // Such an operator makes the host wait on a GPU too. Indexing does only with a mask.
  bool needs_the_data() const {
    if (op_.schema().name() == "aten::index") {
      const auto is_mask = [](const at::Tensor& index) { return index.element_size() == 1; };
      return std::any_of(tensors_.begin() + 1, tensors_.end(), is_mask);
    }
    const auto is_number = [](const c10::Argument& result) {
      return result.type()->isSubtypeOf(*c10::NumberType::get()) || result.type()->kind() == c10::TypeKind::BoolType;
    };
    return op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output) ||
           std::ranges::any_of(op_.schema().returns(), is_number);
  }

  // A rehearsal on made-up data gives the outputs' shapes, and the errors that a GPU's host code raises at once.
  Stack queue() {
    Stack blanks = Mirror(Mirror::kZeros)(arguments_);
    Stack shapes;
    try {
      shapes = on_cpu(op_, blanks);
    } catch (const c10::Error&) {  // Zeros make good indices, but bad divisors.
      blanks = Mirror(Mirror::kNonzero)(arguments_);
      shapes = on_cpu(op_, blanks);
    }
    const Stack outputs = make_outputs(blanks, shapes);
    Mirror mirror(Mirror::kSameMemory);
    launch([op = op_, arguments = mirror(arguments_), targets = tensors_in(mirror(outputs))] {
      copy_where_needed(targets, tensors_in(on_cpu(op, arguments)));
    });
    return outputs;
  }

  // The kernel has run. What it did not write straight into the device's memory is copied there.
  Stack deliver(const Stack& mirrored, const Stack& results) {
    const Stack outputs = make_outputs(mirrored, results);
    Stack written = outputs, sources = results;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const c10::AliasInfo* alias = op_.schema().arguments()[index].alias_info();
      if (!results.empty() || !alias || !alias->isWrite()) continue;
      written.push_back(arguments_[index]);
      sources.push_back(mirrored[index]);
    }
    launch([targets = tensors_in(Mirror(Mirror::kSameMemory)(written)), sources = tensors_in(sources)] {
      copy_where_needed(targets, sources);
    });
    return outputs;
  }

  // Resizes the arguments that the CPU's kernel resized, and allocates the results that are new.
  Stack make_outputs(const Stack& mirrored, const Stack& results) const {
    const std::vector<at::Tensor> mirrors = tensors_in(mirrored);
    for (size_t index = 0; index < mirrors.size(); ++index) {
      const at::Tensor &tensor = tensors_[index], &mirror = mirrors[index];
      if (tensor.sizes() == mirror.sizes()) continue;
      tensor.resize_(mirror.sizes());
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(mirror.sizes(), mirror.strides());
    }
    const auto output_for = [&](const at::Tensor& result) {
      for (size_t index = 0; index < mirrors.size(); ++index) {
        if (result.is_same(mirrors[index])) return tensors_[index];
      }
      return at::empty_strided(result.sizes(), result.strides(), result.options().device(stream_.device()));
    };
    Stack outputs;
    for (const c10::IValue& result : results) outputs.push_back(map_tensors(result, output_for));
    return outputs;
  }

  static void copy_where_needed(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources) {
    for (size_t index = 0; index < targets.size(); ++index) {
      if (targets[index].const_data_ptr() != sources[index].const_data_ptr()) targets[index].copy_(sources[index]);
    }
  }

  void launch(std::function<void()> kernel) const {
    C10_CUDA_CHECK(launch_kernel(stream_, [kernel = std::move(kernel)] {
      const PlainDispatch plain;
      ExitGate::run_unless_exiting(kernel);
    }));
  }

  const PlainDispatch plain_;
  const c10::OperatorHandle op_;
  Stack arguments_;
  const std::vector<at::Tensor> tensors_;
  const c10::cuda::CUDAGuard guard_;
  const c10::cuda::CUDAStream stream_;
};

}  // namespace stand_in

// An operator's arguments as the CPU's kernel takes them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>

#include <cstdlib>
#include <cstring>
#include <unordered_map>

namespace stand_in {

// A copy of `value` with `change` applied to each of its tensors.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

inline std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (at::Tensor& tensor : tensors_in(value.toListRef())) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

// Makes CPU tensors that are laid out, and overlap, as CUDA tensors do. They keep no memory of the device alive, just
// as a kernel does not, so a tensor that is freed too early is overwritten.
class Mirror {
 public:
  enum Contents { kSameMemory, kZeros, kNonzero };

  explicit Mirror(Contents contents) : contents_(contents) {}

  at::Tensor operator()(const at::Tensor& tensor) {
    at::Tensor& mirrored = tensors_[tensor.unsafeGetTensorImpl()];
    if (!mirrored.defined()) mirrored = tensor.is_cuda() ? view(tensor) : snapshot(tensor);
    return mirrored;
  }

  torch::jit::Stack operator()(const torch::jit::Stack& arguments) {
    torch::jit::Stack mirrored;
    for (const c10::IValue& argument : arguments) {
      const auto mirror = [this](const at::Tensor& tensor) { return (*this)(tensor); };
      mirrored.push_back(argument.isDevice() ? c10::Device(c10::kCPU) : map_tensors(argument, mirror));
    }
    return mirrored;
  }

 private:
  at::Tensor view(const at::Tensor& tensor) {
    c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = storage_like(tensor.storage());
    auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
  }

  c10::Storage storage_like(const c10::Storage& storage) const {
    c10::DataPtr data(storage.data_ptr().get(), c10::kCPU);
    if (contents_ != kSameMemory) {
      void* blank = std::calloc(storage.nbytes(), 1);
      if (contents_ == kNonzero) std::memset(blank, 0x3f, storage.nbytes());
      data = c10::DataPtr(blank, blank, std::free, c10::kCPU);
    }
    return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true};
  }

  // A launch takes the host's values with it.
  static at::Tensor snapshot(const at::Tensor& tensor) {
    at::Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }

  const Contents contents_;
  std::unordered_map<c10::TensorImpl*, at::Tensor> tensors_;
  std::unordered_map<c10::StorageImpl*, c10::Storage> storages_;
};

}  // namespace stand_in

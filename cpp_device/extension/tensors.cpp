// The operators that every device has to have: making, resizing, viewing and copying tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "extension/extension.h"

namespace demo {

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "this storage cannot be resized");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = device_allocator().allocate(bytes);
  if (bytes && storage.nbytes()) {
    device_allocator().copy_data(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor make_empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
                  optional<bool> /*pinned*/, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool> /*pinned*/) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys, c10::dtype_or_default(dtype));
}

size_t bytes_spanned(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

void fit_storage(const Tensor& tensor) {
  if (bytes_spanned(tensor) > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes_spanned(tensor));
}

const Tensor& resize_tensor(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  if (impl.sizes() != sizes) impl.set_sizes_contiguous(sizes);
  if (format) impl.empty_tensor_restride(*format);
  fit_storage(self);
  return self;
}

Tensor& set_to_storage(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "a tensor on ", self.device(), " cannot use ", storage.device());
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
  fit_storage(self);
  return self;
}

Tensor& set_to_nothing(Tensor& self) { return set_to_storage(self, self.new_empty({0}).storage(), 0, {0}, {}); }

void launch_copy(Stream* stream, Tensor target, Tensor source) {
  launch_on_views(stream, [target, source] { target.copy_(source); });
}

// As with CUDA, the copy is on the source's stream, between what the target's stream has and what it gets next.
void copy_on_devices(const Tensor& target, const Tensor& source) {
  Stream *sending = current_stream(source.get_device()), *receiving = current_stream(target.get_device());
  wait_stream(sending, receiving);
  launch_copy(sending, host_view(target), host_view(source));
  wait_stream(receiving, sending);
}

void copy_with_host(const Tensor& target, const Tensor& source, bool non_blocking) {
  const Tensor& on_host = source.is_cpu() ? source : target;
  Stream* stream = current_stream((source.is_cpu() ? target : source).get_device());
  bool pinned = is_pinned(on_host.const_data_ptr());
  // Pageable memory may be gone when the call has returned. A source can be staged, and a target has to be waited for.
  bool is_staged = non_blocking && !pinned && source.is_cpu();
  launch_copy(stream, host_view(target), is_staged ? host_view(source).clone() : host_view(source));
  if (non_blocking && pinned) {
    record_pinned_use(on_host.const_data_ptr(), stream);
  } else if (!is_staged) {
    synchronize(record(stream));
  }
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  source.expand(target.sizes());  // Raises here what would otherwise break the device.
  if (target.is_same(source) || target.numel() == 0) return target;
  if (source._is_zerotensor()) return target.zero_();
  at::assert_no_internal_overlap(target);
  at::assert_no_partial_overlap(target, source);
  if (target.is_cpu() || source.is_cpu()) {
    copy_with_host(target, source, non_blocking);
  } else {
    copy_on_devices(target, source);
  }
  return target;
}

// torch's CPU fallback writes its results back with this.
Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return resize_tensor(target, source.sizes(), std::nullopt).copy_(source);
}

void record_stream(Tensor& self, c10::Stream stream) {
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize_tensor);
  library.impl("set_", set_to_nothing);
  library.impl("set_.source_Storage_storage_offset", set_to_storage);
  // Not _copy_from, which torch would reach again and again while it resolves a conjugate view.
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("record_stream", record_stream);

  // These touch no data, so torch's own serve any device.
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
}

}  // namespace demo

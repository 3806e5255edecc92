// What the files of the torch extension share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "runtime/runtime.h"

namespace demo {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;

// guard.cpp
Stream* current_stream(int device);
Stream* stream_of(c10::Stream stream);

// allocator.cpp
c10::DeviceAllocator& device_allocator();

// pinned.cpp
c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);
// Keeps the pinned block from being freed before the stream has run what it holds by then.
void record_pinned_use(const void* address, Stream* stream);

// tensors.cpp
void resize_storage(const c10::Storage& storage, size_t bytes);

// kernels.cpp
// A CPU tensor over the same memory. Like a real kernel's pointer, it does not keep that memory alive.
at::Tensor host_view(const at::Tensor& tensor);
// For a kernel that calls torch's CPU operators.
void launch_on_views(Stream* stream, Kernel kernel);

}  // namespace demo

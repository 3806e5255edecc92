#include "arithmetic.h"

#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

#include "errors.h"

namespace stand_in {
namespace {

// Calls `body` with a value of the C++ type.
template <class Body>
auto with_type(ncclDataType_t type, Body body) {
  switch (type) {
    case ncclInt8: return body(int8_t{});
    case ncclUint8: return body(uint8_t{});
    case ncclInt32: return body(int32_t{});
    case ncclUint32: return body(uint32_t{});
    case ncclInt64: return body(int64_t{});
    case ncclUint64: return body(uint64_t{});
    case ncclFloat16: return body(__half{});
    case ncclFloat32: return body(float{});
    case ncclFloat64: return body(double{});
    case ncclBfloat16: return body(__nv_bfloat16{});
    case ncclFloat8e4m3: return body(__nv_fp8_e4m3{});
    case ncclFloat8e5m2: return body(__nv_fp8_e5m2{});
    default: throw NcclError{ncclInvalidArgument, "invalid type " + std::to_string(type)};
  }
}

// Integers wrap. Narrow floats are rounded after each step; those of 8 bits go through half, and saturate.
template <class T, class Operator>
T compute(Operator op, T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(op(static_cast<uint64_t>(x), static_cast<uint64_t>(y)));
  } else if constexpr (std::is_floating_point_v<T>) {
    return op(x, y);
  } else if constexpr (sizeof(T) == 1) {
    return T(__half(op(float(x), float(y))));
  } else {
    return T(op(float(x), float(y)));
  }
}

// A NaN loses to any number.
template <class T>
T extreme(bool least, T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    return (x < y) == least ? x : y;
  } else {
    return compute([least](auto a, auto b) { return least ? std::fmin(a, b) : std::fmax(a, b); }, x, y);
  }
}

}  // namespace

size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

Reduction::Reduction(ncclRedOp_t op, ncclDataType_t type, int ranks) : op_(op == ncclAvg ? ncclSum : op), type_(type) {
  if (op != ncclAvg) return;
  with_type(type, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      divisor_ = ranks;
    } else {
      const T factor(static_cast<std::conditional_t<std::is_same_v<T, double>, double, float>>(1.0 / ranks));
      *this = Reduction(&factor, ncclScalarHostImmediate, type);
    }
  });
}

Reduction::Reduction(const void* scalar, ncclScalarResidence_t residence, ncclDataType_t type)
    : type_(type), multiplies_(true) {
  if (residence == ncclScalarDevice) {
    factor_on_device_ = scalar;
  } else {
    std::memcpy(&factor_bits_, scalar, size_of(type));
  }
}

void Reduction::prepare(char* data, size_t count) const {
  if (!multiplies_) return;
  with_type(type_, [&]<class T>(T factor) {
    std::memcpy(static_cast<void*>(&factor), factor_on_device_ ? factor_on_device_ : &factor_bits_, sizeof factor);
    T* values = reinterpret_cast<T*>(data);
    for (size_t i = 0; i < count; ++i) values[i] = compute(std::multiplies(), values[i], factor);
  });
}

void Reduction::combine(char* accumulated, const char* other, size_t count) const {
  with_type(type_, [&]<class T>(T) {
    T* x = reinterpret_cast<T*>(accumulated);
    const T* y = reinterpret_cast<const T*>(other);
    if (op_ == ncclSum) {
      for (size_t i = 0; i < count; ++i) x[i] = compute(std::plus(), x[i], y[i]);
    } else if (op_ == ncclProd) {
      for (size_t i = 0; i < count; ++i) x[i] = compute(std::multiplies(), x[i], y[i]);
    } else {
      for (size_t i = 0; i < count; ++i) x[i] = extreme(op_ == ncclMin, x[i], y[i]);
    }
  });
}

void Reduction::finish(char* data, size_t count) const {
  if (divisor_ == 1) return;
  with_type(type_, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      T* values = reinterpret_cast<T*>(data);
      for (size_t i = 0; i < count; ++i) values[i] = static_cast<T>(values[i] / divisor_);
    }
  });
}

}  // namespace stand_in

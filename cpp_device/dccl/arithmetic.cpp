#include "dccl/arithmetic.h"

#include <bit>
#include <cstdint>
#include <type_traits>

#include "dccl/errors.h"

namespace dccl {
namespace {

// The upper half of a float, rounded to nearest even.
class BFloat16 {
 public:
  explicit BFloat16(double value) {
    auto whole = std::bit_cast<uint32_t>(static_cast<float>(value));
    uint32_t is_odd = whole >> 16 & 1;
    bits_ = value != value ? 0x7fc0 : (whole + 0x7fff + is_odd) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

// Calls `body` with a null pointer to the type's elements.
auto with_type(dcclDataType_t type, auto body) {
  switch (type) {
    case dcclInt8: return body(static_cast<int8_t*>(nullptr));
    case dcclUint8: return body(static_cast<uint8_t*>(nullptr));
    case dcclInt32: return body(static_cast<int32_t*>(nullptr));
    case dcclUint32: return body(static_cast<uint32_t*>(nullptr));
    case dcclInt64: return body(static_cast<int64_t*>(nullptr));
    case dcclUint64: return body(static_cast<uint64_t*>(nullptr));
    case dcclFloat16: return body(static_cast<_Float16*>(nullptr));
    case dcclFloat32: return body(static_cast<float*>(nullptr));
    case dcclFloat64: return body(static_cast<double*>(nullptr));
    case dcclBfloat16: return body(static_cast<BFloat16*>(nullptr));
  }
  throw Error(dcclInvalidArgument, "there is no data type " + std::to_string(type));
}

// Integers wrap around, since this is built with -fwrapv. NaN wins in a minimum or a maximum.
template <class T>
T combine(T left, T right, dcclRedOp_t op) {
  switch (op) {
    case dcclProd: return left * right;
    case dcclMax: return left >= right || left != left ? left : right;
    case dcclMin: return left <= right || left != left ? left : right;
    default: return left + right;
  }
}

}  // namespace

size_t size_of(dcclDataType_t type) {
  return with_type(type, []<class T>(T*) { return sizeof(T); });
}

void reduce_blocks(void* output, const void* blocks, size_t count, int ranks, dcclDataType_t type, dcclRedOp_t op) {
  with_type(type, [&]<class T>(T*) {
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    const T* values = static_cast<const T*>(blocks);
    for (size_t i = 0; i < count; ++i) {
      auto total = static_cast<Total>(values[i]);
      for (int rank = 1; rank < ranks; ++rank) total = combine(total, static_cast<Total>(values[rank * count + i]), op);
      static_cast<T*>(output)[i] = static_cast<T>(op == dcclAvg ? total / ranks : total);
    }
  });
}

}  // namespace dccl

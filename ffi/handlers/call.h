// What every handler does: check XLA's buffers, start a kernel, and report the first fault.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <limits>
#include <sstream>
#include <string>

#include "handlers/targets.h"
#include "kernels/common/dtypes.h"
#include "xla/ffi/api/ffi.h"

namespace jax_rwkv {

namespace ffi = xla::ffi;

// What a buffer must be. An optional one may also be empty, and then reads as null.
struct Expected {
  Expected optional() const { return {type, elements, alignment, true}; }

  // For a kernel that accesses it one element at a time.
  Expected by_element() const {
    return {type, elements, std::max<int>(ffi::ByteWidth(type), 1), is_optional};
  }

  ffi::DataType type;
  int64_t elements;
  int alignment = 16;
  bool is_optional = false;
};

// Hands out a call's operands and results in order. After a fault it hands out null.
class Call {
 public:
  Call(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
       ffi::Dictionary attributes)
      : stream_(stream), operands_(operands), results_(results), attributes_(attributes) {}

  bool ok() const { return fault_.empty(); }

  template <class... Parts>
  bool require(bool holds, const Parts&... message) {
    if (!holds && ok()) {
      std::ostringstream text;
      (text << ... << message);
      fault_ = text.str();
    }
    return ok();
  }

  // Call this first: `peek` relies on it.
  bool require_counts(size_t operands, size_t results) {
    return require(operands_.size() == operands && results_.size() == results, "expected ",
                   operands, " operands and ", results, " results; got ", operands_.size(), " and ",
                   results_.size());
  }

  ffi::AnyBuffer peek(size_t operand) const { return *operands_.get<ffi::AnyBuffer>(operand); }
  ffi::AnyBuffer peek_next() const { return peek(next_operand_); }

  // The size of a buffer's axis, counted from the back: -1 is the last.
  int size(const char* name, ffi::AnyBuffer buffer, int axis) {
    const int rank = buffer.dimensions().size();
    if (!require(rank >= -axis, name, " needs ", -axis, " axes; got ", rank)) return 1;
    const int result = narrow(name, buffer.dimensions()[rank + axis]);
    return ok() ? result : 1;
  }

  template <class Value>
  Value attribute(const char* name) {
    const auto value = attributes_.get<Value>(name);
    require(value.has_value(), "the attribute ", name, " is missing or has the wrong type");
    return value.has_value() ? *value : Value{};
  }

  ffi::AnyBuffer peek_result(size_t result) const { return **results_.get<ffi::AnyBuffer>(result); }

  template <class Element = void>
  const Element* operand(const char* name, const Expected& expected) {
    return static_cast<const Element*>(checked(name, peek(next_operand_++), expected));
  }

  template <class Element = void>
  Element* result(const char* name, const Expected& expected) {
    return static_cast<Element*>(checked(name, peek_result(next_result_++), expected));
  }

  DType dtype(const char* name, ffi::DataType type) {
    require(type == ffi::BF16 || type == ffi::F16 || type == ffi::F32, name,
            " must be BF16, F16 or F32; got ", type);
    return type == ffi::BF16  ? DType::kBFloat16
           : type == ffi::F16 ? DType::kFloat16
                              : DType::kFloat32;
  }

  // A size that kernels index with an int, with room to round it up.
  int narrow(const char* name, int64_t size) {
    constexpr int64_t kLimit = std::numeric_limits<int>::max() - 1024;
    require(size > 0 && size <= kLimit, name, " must be from 1 to ", kLimit, "; got ", size);
    return static_cast<int>(size);
  }

  // Runs `start(stream)` unless there has been a fault.
  template <class Start>
  void enqueue(Start start) {
    if (ok() && status_ == cudaSuccess) status_ = start(stream_);
  }

  ffi::Error outcome(const char* target) const {
    if (!ok()) return ffi::Error::InvalidArgument(std::string(target) + ": " + fault_);
    if (status_ == cudaSuccess) return ffi::Error::Success();
    return ffi::Error::Internal(std::string(target) + ": CUDA: " + cudaGetErrorString(status_));
  }

 private:
  void* checked(const char* name, ffi::AnyBuffer buffer, const Expected& expected) {
    if (!ok()) return nullptr;
    const int64_t elements = buffer.element_count();
    if (expected.is_optional && elements == 0) return nullptr;
    require(buffer.element_type() == expected.type && elements == expected.elements, name,
            " must hold ", expected.elements, " of ", expected.type, "; got ", elements, " of ",
            buffer.element_type());
    require(reinterpret_cast<uintptr_t>(buffer.untyped_data()) % expected.alignment == 0, name,
            " must be aligned to ", expected.alignment, " bytes");
    return ok() ? buffer.untyped_data() : nullptr;
  }

  cudaStream_t stream_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  size_t next_operand_ = 0, next_result_ = 0;
  std::string fault_;
  cudaError_t status_ = cudaSuccess;
};

template <void (*kHandle)(Call&)>
Target target(const char* name) {
  static const auto handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::PlatformStream<cudaStream_t>>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(
              [name](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     ffi::Dictionary attributes) {
                Call call(stream, operands, results, attributes);
                kHandle(call);
                return call.outcome(name);
              },
              {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_Handler* entry = [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
  return {name, reinterpret_cast<void*>(entry)};
}

}  // namespace jax_rwkv

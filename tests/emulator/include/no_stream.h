// Goes before each handler's source: XLA's CPU runtime has no stream to give it.
#pragma once

#include <cuda_runtime.h>

#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  template <class... Unused>
  static std::optional<Type> Decode(Unused&&...) {
    return Type{};
  }
};

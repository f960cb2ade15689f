// The WKV-6 kernels, as host code sees them. jax_rwkv/ops/wkv6/reference.py defines the result.
#pragma once

#include "kernels/matrix_state/call.h"

namespace jax_rwkv {

struct Wkv6 {
  // A record is the state alone.
  static constexpr int record_elements(DType, int head_size) { return head_size * head_size; }

  // For bfloat16 and float16, on tensor cores.
  static cudaError_t chunked_forward(const ForwardCall& call, cudaStream_t stream);
  static cudaError_t chunked_backward(const BackwardCall& call, cudaStream_t stream);

  // For float32.
  static cudaError_t recurrent_forward(const ForwardCall& call, cudaStream_t stream);
  static cudaError_t recurrent_backward(const BackwardCall& call, cudaStream_t stream);

  static cudaError_t step(const StepCall& call, cudaStream_t stream);
};

}  // namespace jax_rwkv

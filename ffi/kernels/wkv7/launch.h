// The WKV-7 kernels, as host code sees them. jax_rwkv/ops/wkv7/reference.py defines the result.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/sequence.h"

namespace jax_rwkv::wkv7 {

template <class Pointer>
struct Six {
  Pointer r, w, k, v, a, b;
};
using Inputs = Six<const void*>;
using Gradients = Six<void*>;

// The forward pass leaves the backward pass one record per head and span of tokens: the state on
// entry and each token's a^T S, in bfloat16 for 16-bit inputs and in float32 otherwise.
constexpr int record_elements(DType dtype, int head_size) {
  return (head_size + span_tokens(dtype, head_size)) * head_size;
}

// States are [batch, heads, key, value]. The head size is 64 or 128.
struct ForwardCall {
  Sequences sequences;
  Inputs inputs;
  const float* state;  // Null for the empty state. May equal final_state.
  void* y;
  float* final_state;
  void* records;  // Null for inference.
};

struct BackwardCall {
  Sequences sequences;
  Inputs inputs;
  const void* records;
  const void* dy;
  const float* d_final_state;  // Null for zeros.
  Gradients gradients;
  float* d_state;  // Null if it is not wanted.
  float* scratch;  // A state's worth for float32 inputs; otherwise unused.
};

// Inputs are [batch, heads, head_size], with any head size up to 128.
struct StepCall {
  int64_t batch, pool_size;
  int heads, head_size;
  DType dtype, decay_dtype;
  Inputs inputs;
  const float* state;    // [pool_size, heads, key, value]. May equal new_state.
  const int32_t* slots;  // Null: row i uses state i.
  const uint8_t* reset;  // Null, or one for each `heads_per_reset` consecutive heads.
  int heads_per_reset;
  void* y;
  float* new_state;
};

// For bfloat16 and float16: chunked, on tensor cores.
cudaError_t chunked_forward(const ForwardCall& call, cudaStream_t stream);
cudaError_t chunked_backward(const BackwardCall& call, cudaStream_t stream);

// For float32: token by token.
cudaError_t recurrent_forward(const ForwardCall& call, cudaStream_t stream);
cudaError_t recurrent_backward(const BackwardCall& call, cudaStream_t stream);

cudaError_t step(const StepCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::wkv7

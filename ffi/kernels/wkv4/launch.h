// The WKV-4 kernels, as host code sees them. jax_rwkv/ops/wkv4/reference.py defines the result.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"
#include "kernels/common/flags.h"
#include "kernels/common/slots.h"

namespace jax_rwkv::wkv4 {

// A state is [batch, 3, channels]: p, q and m, which stand for the sums p e^m and q e^m.
constexpr int kStateParts = 3;

struct Inputs {
  int64_t batch;
  int time, channels;
  DType dtype;
  const float* w;     // [batch, channels].
  const void *k, *v;  // [batch, time, channels].
  const float* u;     // Like w.
};

struct ForwardCall {
  Inputs inputs;
  const float* state;     // Null for the empty state. May equal final_state.
  const uint32_t* flags;  // [batch, chunks, channels], or null.
  void* y;
  float* final_state;
  float* records;  // The state before each chunk and after the last. Null for inference.
};

struct BackwardCall {
  Inputs inputs;
  const uint32_t* flags;
  const float* records;
  const void* dy;
  const float* d_final_state;  // Null for zeros.
  float* dw;
  void *dk, *dv;
  float* du;
  float* d_state;  // Null if it is not wanted.
};

struct StepCall {
  Inputs inputs;
  const float* state;  // May equal new_state.
  StateSlots rows;     // Channels count as heads.
  void* y;
  float* new_state;
};

cudaError_t forward(const ForwardCall& call, cudaStream_t stream);
cudaError_t backward(const BackwardCall& call, cudaStream_t stream);
cudaError_t step(const StepCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::wkv4

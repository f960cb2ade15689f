// The mHC kernels, as host code sees them. jax_rwkv/ops/mhc/reference.py defines the results.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::mhc {

constexpr int kMaxStreams = 8;

// For each token, out[i] = sum_j h[i, j] x[j] + g[i] y.
struct Mixture {
  int tokens, outputs, inputs, channels;
  DType dtype;
  const void* x;   // [tokens, inputs, channels]
  const float* h;  // [tokens, outputs, inputs]
  const void* y;   // [tokens, channels], or null.
  const float* g;  // [tokens, outputs]; null with y.
};

struct MixtureGradients {
  void* x;
  float* h;
  void* y;
  float* g;
};

cudaError_t mix_forward(const Mixture& call, void* out, cudaStream_t stream);
cudaError_t mix_backward(const Mixture& call, const void* d_out, const MixtureGradients& gradients,
                         cudaStream_t stream);

// In these two, a cotangent makes `result` the input's gradient; null makes it the output.
struct SinkhornCall {
  int matrices, streams, iterations;
  float eps;
  const float *logits, *cotangent;
  float* result;
};

struct NormCall {
  int rows, channels;
  DType dtype;
  float eps;
  const void *x, *cotangent;
  void* result;
};

cudaError_t sinkhorn(const SinkhornCall& call, cudaStream_t stream);
cudaError_t rmsnorm(const NormCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::mhc

// The rope kernel, as host code sees it. jax_rwkv/ops/rope/reference.py defines the result.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::rope {

constexpr int kMaxRotaryDim = 8192;  // A token's sines and cosines lie in shared memory.

// Pair j turns by position * first_frequency * frequency_ratio^j, in half turns.
struct RotationCall {
  int tokens, heads, head_size, rotary_dim;
  bool interleaved;
  DType dtype;
  double first_frequency, frequency_ratio;
  const void* x;             // [tokens, heads, head_size]
  const int32_t* positions;  // [tokens, heads]. Only head 0's is read.
  void* y;
};

cudaError_t rotate(const RotationCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::rope

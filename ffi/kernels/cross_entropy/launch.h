// From float32 logits to each row's loss and their gradient. `losses_and_slopes` in
// ops/cross_entropy/xla.py is the definition.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::cross_entropy {

struct LogitsCall {
  DType slope_dtype;
  int rows, vocabulary;
  const float* logits;              // [rows, vocabulary]
  const int32_t* targets;           // [rows]
  const float *shares, *penalties;  // [rows]
  float* losses;                    // [rows]
  void* slopes;                     // [rows, vocabulary], or null.
};

cudaError_t losses_and_slopes(const LogitsCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::cross_entropy

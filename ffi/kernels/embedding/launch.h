// An embedding's gradient: each entry of the table gets the sum of its tokens' rows, in order.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::embedding {

struct SumCall {
  DType dtype;
  int entries, width;
  const void* rows;              // [tokens, width]
  const int32_t* order;          // [tokens]: their positions, sorted by id.
  const int32_t *starts, *ends;  // [entries]: each one's stretch of `order`.
  float* sums;                   // [entries, width]
};

cudaError_t sum_rows(const SumCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::embedding

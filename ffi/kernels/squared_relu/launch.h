// The channel mix's two wide products with its activation applied on the way out. Only for Hopper.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::squared_relu {

// Both widths are multiples of 8.
struct ProductCall {
  DType dtype;
  int rows, inputs, outputs;
  const void* x;       // [rows, inputs]
  const void* matrix;  // [inputs, outputs] or, with `squares`, [outputs, inputs]
  // Without it, y = relu(x matrix)^2. With it, y = (x matrix^T) 2 sqrt(squares).
  const void* squares;
  void* y;  // [rows, outputs]
};

cudaError_t product(const ProductCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::squared_relu

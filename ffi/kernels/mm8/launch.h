// The mm8 kernels, as host code sees them. jax_rwkv/ops/mm8/reference.py defines the result.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::mm8 {

// The tensor cores take bfloat16, so a float32 x goes through them as a high and a low part.
constexpr int parts_of(DType dtype) { return dtype == DType::kFloat32 ? 2 : 1; }

constexpr int kMaxRows = 256, kChunkInputs = 2048;

// What a chunk of a row of x adds to its outputs beside its product with the bytes.
struct alignas(16) RowTerms {
  float scaled;  // sum(x * ry), which undoes the centring of the bytes.
  float offset;  // x . my
  float sum;     // Of x; it multiplies mx.
};

// y[rows, outputs] = x[rows, inputs] times the matrix.
struct ProductCall {
  int rows, inputs, outputs;
  int padded_inputs, padded_outputs;  // Rounded up to multiples of 8.
  int parts, chunks;
  DType dtype, out_dtype;
  const void* x;
  const uint8_t* values;  // [inputs, outputs]
  const float *mx, *rx, *my, *ry;
  void* y;

  // Scratch.
  BFloat16* scaled;  // [parts, rows, padded_inputs]: x * ry.
  RowTerms* terms;   // [rows, chunks]
  // [parts, max_splits, rows, padded_outputs]. May be null for one part and an even `outputs`.
  float* partial_sums;
  int max_splits;  // Into how many stretches the inputs may be cut, to fill the GPU.
};

cudaError_t product(const ProductCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::mm8

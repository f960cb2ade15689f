// What the kernels of a few rows' products share: each block's task.
#pragma once

#include "kernels/rwkv7_decode/input.cuh"

namespace jax_rwkv::rwkv7_decode {

constexpr int kReleaseTiles = 3;  // This far from its end, a block lets the next kernel start.

// Rounded up to whole clusters.
template <int kCluster = 1>
__host__ __device__ inline int strips_of(const Product& product) {
  return ceil_div(product.matrix.outputs, kCluster * product.strip_columns) * kCluster;
}

template <int kCluster>
__host__ __device__ inline int blocks_of(const Product& product) {
  return strips_of<kCluster>(product) * product.splits;
}

template <int kCluster = 1>
int blocks_of(const ProductsCall& call) {
  int blocks = 0;
  for (int i = 0; i < call.count; ++i) blocks += blocks_of<kCluster>(call.products[i]);
  return blocks;
}

// A strip of the columns of one product and, for partial sums, a stretch of its inputs.
struct Task {
  int product, strip, split, first_column, begin, end;
};

template <int kCluster = 1>
__device__ inline Task task_of(const ProductsCall& call) {
  const auto blocks = [&](int index) { return blocks_of<kCluster>(call.products[index]); };
  int index = 0, block = blockIdx.x;
  while (index + 1 < call.count && block >= blocks(index)) block -= blocks(index++);
  const Product& product = call.products[index];
  const int inputs = product.matrix.inputs, strips = strips_of<kCluster>(product);
  const int stretch = ceil_div(inputs, product.splits * kTileInputs) * kTileInputs;
  const int begin = min(block / strips * stretch, inputs);
  return {index,          block % strips,
          block / strips, block % strips * product.strip_columns,
          begin,          min(begin + stretch, inputs)};
}

}  // namespace jax_rwkv::rwkv7_decode

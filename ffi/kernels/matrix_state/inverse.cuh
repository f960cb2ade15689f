// Solving for what a chunk's tokens read of each other's writes.
#pragma once

#include "kernels/matrix_state/decay.cuh"

namespace jax_rwkv {

// (I - lower)^-1, by doubling the inverted diagonal blocks. Repeated squaring would be shorter, but
// is unstable on a run of equal keys.
__device__ inline Fragment invert(const Fragment& lower) {
  Fragment x = ones(neighbour_mask(0)) | (lower & neighbour_mask(1));
#pragma unroll
  for (int group = 2; group < kChunkTokens; group *= 2) {
    const Fragment mask = neighbour_mask(group);
    x = x | (pack(product(x, pack(product(transpose(x), lower & mask)))) & mask);
  }
  return x;
}

__device__ inline Accumulator product(const SplitFragment& left, const SplitFragment& right) {
  Accumulator sum = product(left.low, right.high);
  add_product(sum, left.high, right.low);
  add_product(sum, left.high, right.high);
  return sum;
}

// The same to 16 bits.
__device__ inline SplitFragment invert(const SplitFragment& lower) {
  const auto under = [](const SplitFragment& x, const Fragment& mask) {
    return SplitFragment{x.high & mask, x.low & mask};
  };
  SplitFragment x = under(lower, neighbour_mask(1));
  x.high = x.high | ones(neighbour_mask(0));
#pragma unroll 1
  for (int group = 2; group < kChunkTokens; group *= 2) {
    const Fragment mask = neighbour_mask(group);
    const SplitFragment transposed{transpose(x.high), transpose(x.low)};
    const SplitFragment below =
        under(split(product(x, split(product(transposed, under(lower, mask))))), mask);
    x = {x.high | below.high, x.low | below.low};
  }
  return x;
}

}  // namespace jax_rwkv

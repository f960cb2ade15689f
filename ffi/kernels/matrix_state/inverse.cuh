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

}  // namespace jax_rwkv

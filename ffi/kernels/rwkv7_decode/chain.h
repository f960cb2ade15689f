// One token of a few rows through RWKV-7's blocks, as the handler sees it.
//
// A block is up to eight kernels, each of which starts while the one before it runs:
//
//     mix -> products -> products -> heads -> products -> mix -> products -> products
//            r, k, v,    low-rank             output             key         value
//            low-rank    second halves
//
// Weights depend on no earlier kernel, so a product fetches them during the small kernels before
// it, and memory stays busy. Every kernel waits for its predecessor before it writes anything.
#pragma once

#include <vector>

#include "kernels/rwkv7_decode/launch.h"

namespace jax_rwkv::rwkv7_decode {

struct Norm {
  const void *scale, *bias, *shares[kMaxMixes];
};

struct Block {
  float *time_shift, *wkv, *channel_shift;
  Norm time_norm, channel_norm;
  HeadsCall heads;  // Its parameters.
  Matrix down[kProjections], up[kProjections], output, key, value;
};

struct StepCall {
  DType dtype;
  int rows, width;
  float norm_epsilon, head_epsilon;
  StateSlots slots;
  const float* x;
  float* new_x;
  // Scratch, of the sizes that the handler checks.
  uint16_t *mixes, *projections, *hidden;
  float* partial_sums;
  mm8::RowTerms* terms;
  float* x_between;  // From a block's first norm to its second.
};

cudaError_t step(const StepCall& call, const std::vector<Block>& blocks, cudaStream_t stream);

}  // namespace jax_rwkv::rwkv7_decode

// Copies each row of an array to a buffer of its own, in one launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_rwkv::unstack {

constexpr int kMaxRows = 128;  // Of one launch, whose arguments hold the pointers.

struct UnstackCall {
  int count, words;  // Rows, and 32-bit words in each.
  const uint32_t* stacked;
  uint32_t* rows[kMaxRows];
};

cudaError_t copy_rows(const UnstackCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::unstack

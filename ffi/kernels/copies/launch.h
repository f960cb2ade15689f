// Copies among many arrays in one launch, where XLA takes one or two for each.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_rwkv::copies {

// Of one launch, whose arguments hold the pointers.
constexpr int kMaxRows = 500, kMaxPools = 256;

// Each row of `stacked` to a buffer of its own.
struct UnstackCall {
  int count, words;  // Rows, and 32-bit words in each.
  const uint32_t* stacked;
  uint32_t* rows[kMaxRows];
};

// In each pool, slot `sources[i]` to slot `slots[i]`, unless either is outside it.
struct SlotsCall {
  int count, copies, size;  // Pools, pairs of slots, and slots in a pool.
  const int32_t *slots, *sources;
  uint32_t* pools[kMaxPools];
  int words[kMaxPools];  // In a slot.
};

cudaError_t unstack(const UnstackCall& call, cudaStream_t stream);
cudaError_t copy_slots(const SlotsCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::copies

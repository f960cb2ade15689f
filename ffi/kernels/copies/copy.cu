// Work: the blocks of one y take an array's row together.
// Cost: bound by memory, or for small rows by the launch.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/copies/launch.h"

namespace jax_rwkv::copies {
namespace {

constexpr int kThreads = 256, kWordsPerThread = 8, kRun = kThreads * kWordsPerThread;
constexpr int kMostBlocksPerRow = 32;

__device__ void copy_row(const uint32_t* from, uint32_t* to, int count) {
  for (int64_t first = blockIdx.x * kRun + threadIdx.x; first < count; first += gridDim.x * kRun) {
    uint32_t words[kWordsPerThread];
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (first + i * kThreads < count) words[i] = from[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (first + i * kThreads < count) to[first + i * kThreads] = words[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    unstack_kernel(const __grid_constant__ UnstackCall call) {
  copy_row(call.stacked + int64_t{blockIdx.y} * call.words, call.rows[blockIdx.y], call.words);
}

__global__ void __launch_bounds__(kThreads) slots_kernel(const __grid_constant__ SlotsCall call) {
  uint32_t* pool = call.pools[blockIdx.y];
  const int words = call.words[blockIdx.y];
  for (int i = 0; i < call.copies; ++i) {
    const int64_t slot = call.slots[i], source = call.sources[i];
    if (min(slot, source) >= 0 && max(slot, source) < call.size) {
      copy_row(pool + source * words, pool + slot * words, words);
    }
  }
}

dim3 grid_for(int rows, int words) {
  return dim3(std::min(ceil_div(words, kRun), kMostBlocksPerRow), rows);
}

}  // namespace

cudaError_t unstack(const UnstackCall& call, cudaStream_t stream) {
  return launch(unstack_kernel, grid_for(call.count, call.words), kThreads, 0, stream, call);
}

cudaError_t copy_slots(const SlotsCall& call, cudaStream_t stream) {
  const int words = *std::max_element(call.words, call.words + call.count);
  return launch(slots_kernel, grid_for(call.count, words), kThreads, 0, stream, call);
}

}  // namespace jax_rwkv::copies

// Work: block y takes a row, and x a run of its words.
// Cost: bound by memory, or for small rows by the launch.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/unstack/launch.h"

namespace jax_rwkv::unstack {
namespace {

constexpr int kThreads = 128, kWordsPerThread = 8, kRun = kThreads * kWordsPerThread;

__global__ void __launch_bounds__(kThreads) copy_rows_kernel(const UnstackCall call) {
  const uint32_t* from = call.stacked + int64_t{blockIdx.y} * call.words;
  uint32_t* to = call.rows[blockIdx.y];
  const int first = blockIdx.x * kRun + threadIdx.x;
  uint32_t words[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (first + i * kThreads < call.words) words[i] = from[first + i * kThreads];
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (first + i * kThreads < call.words) to[first + i * kThreads] = words[i];
  }
}

}  // namespace

cudaError_t copy_rows(const UnstackCall& call, cudaStream_t stream) {
  const dim3 grid(ceil_div(call.words, kRun), call.count);
  return launch(copy_rows_kernel, grid, kThreads, 0, stream, call);
}

}  // namespace jax_rwkv::unstack

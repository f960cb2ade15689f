// Work: a thread takes a few channels of one entry.
// Cost: bound by writing the table, or by the latency of a token that fills most of a batch.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/embedding/launch.h"

namespace jax_rwkv::embedding {
namespace {

constexpr int kThreads = 256;

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) sum_rows_kernel(const SumCall call) {
  const int entry = blockIdx.x, channel = (blockIdx.y * blockDim.x + threadIdx.x) * kWidth;
  if (channel >= call.width) return;
  const T* rows = static_cast<const T*>(call.rows) + channel;
  const int end = call.ends[entry];
  Packed<float, kWidth> sum{};
#pragma unroll 8
  for (int i = call.starts[entry]; i < end; ++i) {
    const auto row = Packed<T, kWidth>::load(rows + int64_t{call.order[i]} * call.width);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sum.words[e] += row[e];
  }
  sum.store(call.sums + int64_t{entry} * call.width + channel);
}

}  // namespace

cudaError_t sum_rows(const SumCall& call, cudaStream_t stream) {
  return with_type(call.dtype, [&](auto element) {
    using T = decltype(element);
    const bool is_aligned = call.width % 4 == 0;
    const int vectors = call.width / (is_aligned ? 4 : 1), threads = threads_for(vectors, kThreads);
    return launch(is_aligned ? sum_rows_kernel<T, 4> : sum_rows_kernel<T, 1>,
                  dim3(call.entries, ceil_div(vectors, threads)), threads, 0, stream, call);
  });
}

}  // namespace jax_rwkv::embedding

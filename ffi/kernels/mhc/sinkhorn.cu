// Sinkhorn-Knopp on many small matrices.
//
// Work:     a lane per row, so N adjacent lanes per matrix. Smaller matrices are padded with zeros.
// Range:    the iterate is kept as log2 P, so a column that underflows at first still recovers.
// Backward: in terms of G = P * dP, the gradient for log P, a step that divides by sums along an
//           axis is G -= P * sum(G), with P its result and whatever eps is. At the start G is the
//           logits' gradient. The iterations are recomputed and held in shared memory.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/mhc/launch.h"

namespace jax_rwkv::mhc {
namespace {

constexpr int kThreads = 64;
constexpr int kHeldIterations = 20;  // More than these are recomputed a stretch at a time.

template <int N>
struct alignas(16) Row {
  template <class Element>
  __device__ static Row of(Element element) {
    Row result;
#pragma unroll
    for (int j = 0; j < N; ++j) result.at[j] = element(j);
    return result;
  }

  __device__ Row powers() const {
    return of([&](int j) { return ptx::exp2(at[j]); });
  }

  __device__ float sum() const {
    float result = at[0];
#pragma unroll
    for (int j = 1; j < N; ++j) result += at[j];
    return result;
  }

  __device__ float column_sum(int j) const { return sum_over_lanes<N>(at[j]); }

  float at[N];
};

// This lane's row of its matrix.
template <int N>
class Lane {
 public:
  __device__ explicit Lane(const SinkhornCall& call) : call_(call) {
    const int64_t matrix = int64_t{blockIdx.x} * (kThreads / N) + threadIdx.x / N;
    const int row = threadIdx.x % N;
    length_ = matrix < call.matrices && row < call.streams ? call.streams : 0;
    offset_ = (matrix * call.streams + row) * call.streams;
  }

  __device__ Row<N> load(const float* from, float padding) const {
    return Row<N>::of([&](int j) { return j < length_ ? from[offset_ + j] : padding; });
  }

  __device__ void store(const Row<N>& row) const {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (j < length_) call_.result[offset_ + j] = row.at[j];
    }
  }

  __device__ Row<N> divide_columns(const Row<N>& p) const {
    return Row<N>::of([&](int j) { return p.at[j] * column_factor(p, j); });
  }

  // Takes log2 P from just after one row step to just after the next.
  __device__ Row<N> advance(const Row<N>& logs) const {
    const Row<N> p = logs.powers();
    const Row<N> factors = Row<N>::of([&](int j) { return column_factor(p, j); });
    const float row =
        row_log(Row<N>::of([&](int j) { return p.at[j] * factors.at[j]; }), call_.eps);
    return Row<N>::of([&](int j) { return logs.at[j] + (ptx::log2(factors.at[j]) - row); });
  }

  __device__ Row<N> logs_after_row_step(int iteration) const {
    Row<N> logs = log_softmax();
#pragma unroll 1
    for (int i = 0; i < iteration; ++i) logs = advance(logs);
    return logs;
  }

 private:
  __device__ Row<N> log_softmax() const {
    const Row<N> logits = load(call_.logits, -INFINITY);
    float largest = length_ ? logits.at[0] : 0.0f;
#pragma unroll
    for (int j = 1; j < N; ++j) largest = fmaxf(largest, logits.at[j]);
    const Row<N> logs = Row<N>::of([&](int j) { return (logits.at[j] - largest) * kLog2E; });
    const float row = row_log(logs.powers(), 0.0f);
    return Row<N>::of([&](int j) { return logs.at[j] - row; });
  }

  // In these two, padding adds 1 so that it never divides by 0.
  __device__ float column_factor(const Row<N>& p, int j) const {
    return ptx::reciprocal(p.column_sum(j) + (j < length_ ? call_.eps : 1.0f));
  }
  __device__ float row_log(const Row<N>& p, float eps) const {
    return ptx::log2(p.sum() + (length_ ? eps : 1.0f));
  }

  const SinkhornCall& call_;
  int length_;
  int64_t offset_;
};

template <int N>
__global__ void __launch_bounds__(kThreads) forward_kernel(const SinkhornCall call) {
  const Lane<N> lane(call);
  lane.store(lane.divide_columns(lane.logs_after_row_step(call.iterations - 1).powers()));
}

template <int N>
__global__ void __launch_bounds__(kThreads) backward_kernel(const SinkhornCall call) {
  Row<N>* held = static_cast<Row<N>*>(ptx::dynamic_shared_memory()) + threadIdx.x;
  const Lane<N> lane(call);
  Row<N> g = lane.load(call.cotangent, 0.0f);
  for (int end = call.iterations; end > 0; end -= kHeldIterations) {
    const int count = min(end, kHeldIterations);
    Row<N> logs = held[0] = lane.logs_after_row_step(end - count);
#pragma unroll 1
    for (int i = 1; i < count; ++i) held[i * kThreads] = logs = lane.advance(logs);
#pragma unroll 1
    for (int i = count - 1; i >= 0; --i) {
      const Row<N> by_rows = held[i * kThreads].powers(), by_columns = lane.divide_columns(by_rows);
      if (end == call.iterations && i == count - 1) {
        g = Row<N>::of([&](int j) { return g.at[j] * by_columns.at[j]; });
      }
      g = Row<N>::of([&](int j) { return g.at[j] - by_columns.at[j] * g.column_sum(j); });
      const float sum = g.sum();
      g = Row<N>::of([&](int j) { return g.at[j] - by_rows.at[j] * sum; });
    }
  }
  lane.store(g);
}

template <int N>
cudaError_t launch_for(const SinkhornCall& call, cudaStream_t stream) {
  const dim3 grid(ceil_div(call.matrices, kThreads / N));
  if (!call.cotangent) return launch(forward_kernel<N>, grid, kThreads, 0, stream, call);
  return launch(backward_kernel<N>, grid, kThreads,
                shared_bytes<Row<N>[kHeldIterations][kThreads]>(), stream, call);
}

}  // namespace

cudaError_t sinkhorn(const SinkhornCall& call, cudaStream_t stream) {
  return call.streams <= 4 ? launch_for<4>(call, stream) : launch_for<kMaxStreams>(call, stream);
}

}  // namespace jax_rwkv::mhc

// Work: a block takes a row, and passes over it twice: for the softmax's norm, then for the slopes.
// Cost: bound by memory. The row's first half, at RWKV's vocabulary, stays in registers between the
// passes, and the rest in the L2 cache, since a multiprocessor runs only one block.
#include <cfloat>
#include <climits>

#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/cross_entropy/launch.h"

namespace jax_rwkv::cross_entropy {
namespace {

constexpr int kMostThreads = 512, kVectors = 8;  // A thread loads that many at once.
constexpr int kKeptBatches = 2;

__device__ float exp_of(float x) { return ptx::exp2(x * kLog2E); }

// Of some logits: the largest, the first place that has it, and the sum of exp(logit - largest).
struct Summary {
  __device__ void add(const Summary& other) {
    const float both = fmaxf(largest, other.largest);
    sum = sum * exp_of(largest - both) + other.sum * exp_of(other.largest - both);
    place = min(largest == both ? place : INT_MAX, other.largest == both ? other.place : INT_MAX);
    largest = both;
  }

  __device__ Summary of_warp() const {
    Summary all = *this;
#pragma unroll
    for (int bit = 16; bit; bit /= 2) {
      all.add({__shfl_xor_sync(kWholeWarp, all.largest, bit),
               __shfl_xor_sync(kWholeWarp, all.sum, bit),
               __shfl_xor_sync(kWholeWarp, all.place, bit)});
    }
    return all;
  }

  float largest = -FLT_MAX, sum = 0.0f;
  int place = INT_MAX;
};

struct Shared {
  Summary by_warp[kMostThreads / 32];
};

// A thread's part of the `index`-th stretch of a row.
template <int kWidth>
struct Batch {
  __device__ static int size() { return kVectors * kWidth * blockDim.x; }
  __device__ int place(int vector) const {
    return index * size() + (vector * blockDim.x + threadIdx.x) * kWidth;
  }

  __device__ void load(const float* row, int length, int new_index) {
    index = new_index;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = place(v) < length ? Packed<float, kWidth>::load(row + place(v))
                                     : Packed<float, kWidth>::of([](int) { return -INFINITY; });
    }
  }

  __device__ Summary summary() const {
    Summary own;
#pragma unroll
    for (int i = 0; i < kVectors * kWidth; ++i) {
      const float logit = vectors[i / kWidth][i % kWidth];
      if (logit > own.largest) own.largest = logit, own.place = place(i / kWidth) + i % kWidth;
    }
#pragma unroll
    for (int i = 0; i < kVectors * kWidth; ++i) {
      own.sum += exp_of(vectors[i / kWidth][i % kWidth] - own.largest);
    }
    return own;
  }

  int index;
  Packed<float, kWidth> vectors[kVectors];
};

template <class Slope, int kWidth>
__global__ void __launch_bounds__(kMostThreads, 1) logits_kernel(const LogitsCall call) {
  auto& shared = *static_cast<Shared*>(ptx::dynamic_shared_memory());
  const int row = blockIdx.x, length = call.vocabulary;
  const int batches = ceil_div(length, Batch<kWidth>::size());
  const float* logits = call.logits + int64_t{row} * length;
  const int target = call.targets[row];
  const float share = call.shares[row], penalty = call.penalties[row];

  Summary all;
  Batch<kWidth> kept[kKeptBatches], passing;
#pragma unroll
  for (int i = 0; i < kKeptBatches; ++i) kept[i].load(logits, length, i);
  for (int i = kKeptBatches; i < batches; ++i) {
    passing.load(logits, length, i);
    all.add(passing.summary());
  }
#pragma unroll
  for (const auto& batch : kept) all.add(batch.summary());
  all = all.of_warp();
  if (lane_index() == 0) shared.by_warp[warp_index()] = all;
  __syncthreads();
  all = (lane_index() < int(blockDim.x / 32) ? shared.by_warp[lane_index()] : Summary{}).of_warp();

  if (call.slopes) {
    Slope* slopes = static_cast<Slope*>(call.slopes) + int64_t{row} * length;
    const float scale = 1.0f / all.sum, pull = penalty * all.largest;
    const auto store = [&](const Batch<kWidth>& batch) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int place = batch.place(v);
        const auto slope = [&](int e) {
          const float chance = exp_of(batch.vectors[v][e] - all.largest) * scale;
          return share * (chance - (place + e == target) + (place + e == all.place ? pull : 0.0f));
        };
        if (place < length) Packed<Slope, kWidth>::of(slope).store(slopes + place);
      }
    };
    for (int i = batches - 1; i >= kKeptBatches; --i) {
      passing.load(logits, length, i);
      store(passing);
    }
#pragma unroll
    for (const auto& batch : kept) store(batch);
  }
  if (threadIdx.x == 0) {
    const bool is_known = target >= 0 && target < length;
    call.losses[row] = is_known ? logf(all.sum) + (all.largest - logits[target]) : NAN;
  }
}

template <class Slope>
cudaError_t start(const LogitsCall& call, cudaStream_t stream) {
  const bool is_aligned = call.vocabulary % 4 == 0;
  const int threads = threads_for(call.vocabulary / (is_aligned ? 4 : 1), kMostThreads);
  return launch(is_aligned ? logits_kernel<Slope, 4> : logits_kernel<Slope, 1>, call.rows, threads,
                shared_bytes<Shared>(), stream, call);
}

}  // namespace

cudaError_t losses_and_slopes(const LogitsCall& call, cudaStream_t stream) {
  return call.slope_dtype == DType::kFloat32 ? start<float>(call, stream)
                                             : start<BFloat16>(call, stream);
}

}  // namespace jax_rwkv::cross_entropy

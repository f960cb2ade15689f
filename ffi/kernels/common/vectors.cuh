// For kernels that stream through memory: wide accesses, and sums over a block.
#pragma once

#include <algorithm>

#include "kernels/common/fragments.cuh"

namespace jax_rwkv {

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer x, int divisor) {
  return (x + divisor - 1) / divisor;
}

// How many elements the widest access holds.
template <class T>
constexpr int kWidest = 16 / sizeof(T);

// Whole warps for `items` pieces of work, or `limit` threads if that is fewer.
inline int threads_for(int64_t items, int limit) {
  return static_cast<int>(std::min<int64_t>(32 * ceil_div(items, 32), limit));
}

// kWidth consecutive elements, moved up to 16 bytes at a time.
template <class T, int kWidth>
struct alignas(std::min<size_t>(kWidth * sizeof(T), 16)) Packed {
  static constexpr bool kPaired = !kIsFloat32<T> && kWidth > 1;

  __device__ static Packed load(const T* from) { return *reinterpret_cast<const Packed*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Packed*>(to) = *this; }

  // Rounds element(0), element(1) and so on.
  template <class Element>
  __device__ static Packed of(Element element) {
    Packed result;
#pragma unroll
    for (int i = 0; i < kWidth; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        result.words[i / 2] = pack_pair<T>(element(i), element(i + 1));
      } else {
        result.words[i] = from_float<T>(element(i));
      }
    }
    return result;
  }

  __device__ float operator[](int i) const {
    if constexpr (kPaired) {
      return i % 2 ? high_of<T>(words[i / 2]) : low_of<T>(words[i / 2]);
    } else {
      return to_float(words[i]);
    }
  }

  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? kWidth / 2 : kWidth];
};

// Adds up each of kCount numbers over a block, in a fixed order. It lives in shared memory.
template <int kCount>
struct BlockSums {
  // All threads call this, once; then any of them may read the totals.
  __device__ void add(const float (&own)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float sum = own[i];
#pragma unroll
      for (int bit = 16; bit; bit /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
      if (lane_index() == 0) by_warp[warp_index()][i] = sum;
    }
    __syncthreads();
  }

  __device__ float total(int i) const {
    float sum = 0.0f;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) sum += by_warp[warp][i];
    return sum;
  }

  float by_warp[16][kCount];  // So a block has at most 512 threads.
};

}  // namespace jax_rwkv

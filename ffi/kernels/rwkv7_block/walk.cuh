// A thread owns a few channels and walks along a stretch of tokens. So it loads its parameters
// once, and sums their gradients in registers, in a fixed order.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/rwkv7_block/launch.h"

namespace jax_rwkv::rwkv7_block {

// A thread's channels come in pieces, a warp's worth of which is contiguous in any dtype.
constexpr int kPiece = 4;

// A thread's channels of one token, as they lie in memory.
template <class T, int kWidth>
struct Stored {
  Packed<T, kPiece> pieces[kWidth / kPiece];
};

// The same in float32, with elementwise arithmetic.
template <int kWidth>
struct Channels {
  template <class Element>
  __device__ static Channels of(Element element) {
    Channels result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.at[i] = element(i);
    return result;
  }

  Channels() = default;
  __device__ Channels(float x) : Channels(of([&](int) { return x; })) {}
  template <class T>
  __device__ Channels(const Packed<T, kWidth>& x) : Channels(of([&](int i) { return x[i]; })) {}
  template <class T>
  __device__ Channels(const Stored<T, kWidth>& x)
      : Channels(of([&](int i) { return x.pieces[i / kPiece][i % kPiece]; })) {}

  __device__ friend Channels operator+(const Channels& x, const Channels& y) {
    return of([&](int i) { return x.at[i] + y.at[i]; });
  }
  __device__ friend Channels operator-(const Channels& x, const Channels& y) {
    return of([&](int i) { return x.at[i] - y.at[i]; });
  }
  __device__ friend Channels operator*(const Channels& x, const Channels& y) {
    return of([&](int i) { return x.at[i] * y.at[i]; });
  }
  __device__ void operator+=(const Channels& x) { *this = *this + x; }

  __device__ float sum() const {
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) total += at[i];
    return total;
  }

  float at[kWidth];
};

using jax_rwkv::sigmoid;

template <int kWidth>
__device__ inline Channels<kWidth> sigmoid(const Channels<kWidth>& x) {
  return Channels<kWidth>::of([&](int i) { return sigmoid(x.at[i]); });
}

// Block x is (row, stretch), and y a strip of the channels. Past the last channel a thread reads
// zeros, so that it can take part in sums, and writes nothing.
template <int kWidth>
struct Walk {
  using Values = Channels<kWidth>;
  static constexpr int kPieces = kWidth / kPiece, kPieceStride = 32 * kPiece;

  __device__ explicit Walk(const Extent& extent) : extent(extent) {
    ptx::wait_for_previous_kernel();
    ptx::release_next_kernel();
    const int64_t stretch = blockIdx.x % extent.stretches;
    row = blockIdx.x / extent.stretches;
    begin = extent.time * stretch / extent.stretches;
    end = extent.time * (stretch + 1) / extent.stretches;
    const int thread = blockIdx.y * blockDim.x + threadIdx.x;
    channel = thread / 32 * 32 * kWidth + thread % 32 * kPiece;
  }

  __device__ bool has(int piece) const { return channel + piece * kPieceStride < extent.channels; }

  // Counts through all rows.
  __device__ int64_t token(int time) const { return int64_t{row} * extent.time + time; }

  // An optional array may be null, and then reads as zeros.
  template <class T, bool kOptional = false>
  __device__ Stored<T, kWidth> load(const void* array, int64_t index) const {
    const T* first = static_cast<const T*>(array) + index * extent.channels + channel;
    Stored<T, kWidth> x{};
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (has(p) && (!kOptional || array)) {
        x.pieces[p] = Packed<T, kPiece>::load(first + p * kPieceStride);
      }
    }
    return x;
  }

  template <class T>
  __device__ void store(void* array, int64_t index, const Values& x) const {
    T* first = static_cast<T*>(array) + index * extent.channels + channel;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      const auto rounded = Packed<T, kPiece>::of([&](int i) { return x.at[p * kPiece + i]; });
      if (has(p)) rounded.store(first + p * kPieceStride);
    }
  }

  // One branch for all of them, so that their loads are in flight together.
  template <int kCount>
  __device__ void load_parameters(const void* const* arrays, Values (&values)[kCount]) const {
    const auto load_all = [&](auto t) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = load<decltype(t)>(arrays[i], parameter_row());
    };
    if (extent.parameter_dtype == DType::kFloat32) return load_all(float{});
    extent.parameter_dtype == DType::kBFloat16 ? load_all(BFloat16{}) : load_all(Float16{});
  }

  __device__ int parameter_row() const { return row / extent.rows_per_parameter; }

  template <int kCount>
  __device__ void store_sums(PartialSums sums, const Values (&own)[kCount],
                             int count = kCount) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) store<float>(sums, int64_t{blockIdx.x} * count + i, own[i]);
    }
  }

  const Extent& extent;
  int row, begin, end, channel;
};

// For a head that kLanes neighbouring lanes share.
template <int kLanes>
struct SumOverHead {
  template <int kWidth>
  __device__ float operator()(const Channels<kWidth>& x) const {
    return sum_over_lanes<kLanes>(x.sum());
  }
};

// A walk in which neighbouring lanes share a head.
struct HeadWalk : Walk<kPiece> {
  static constexpr int kWidth = kPiece, kThreads = 128;

  __device__ HeadWalk(const Extent& extent, int head_size)
      : Walk(extent),
        lanes(head_size / kWidth),
        heads(extent.channels / head_size),
        head(channel / head_size) {}

  __device__ float sum_over_head(const Values& x) const {
    float sum = x.sum();
    for (int bit = lanes / 2; bit; bit /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    return sum;
  }

  template <class Value>
  __device__ Value of_head(const Value* array, int64_t token) const {
    return has(0) ? array[token * heads + head] : Value{};
  }

  __device__ void store_of_head(float* array, int64_t token, float x) const {
    if (has(0) && threadIdx.x % lanes == 0) array[token * heads + head] = x;
  }

  template <class... Arguments>
  static cudaError_t start(void (*kernel)(Arguments...), const Extent& extent, cudaStream_t stream,
                           Arguments... arguments) {
    const int threads = threads_for(extent.channels / kWidth, kThreads);
    const dim3 grid(extent.rows * extent.stretches, ceil_div(extent.channels / kWidth, threads));
    return launch<true>(kernel, grid, threads, 0, stream, arguments...);
  }

  int lanes, heads, head;
};

}  // namespace jax_rwkv::rwkv7_block

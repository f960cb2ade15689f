// How both passes share out the work. A block takes `width` channels of one row. A thread has one
// channel and one chunk in registers, and a scan across the block joins the chunks. The fewer
// channels there are, the narrower and longer the blocks, so that they still fill the device.
#pragma once

#include "kernels/common/flags.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/wkv4/state.cuh"

namespace jax_rwkv::wkv4 {

constexpr int kThreads = 512;

// Two sides, so that a round of the scan needs one barrier.
using ScanMemory = Quad[2][kThreads];

class Place {
 public:
  __device__ Place(const Inputs& in, int width)
      : width(width),
        position(threadIdx.x / width),
        positions(kThreads / width),
        chunks((in.time + kChunkTokens - 1) / kChunkTokens),
        in_(in) {
    const int row_blocks = (in.channels + width - 1) / width;
    const int channel = blockIdx.x % row_blocks * width + threadIdx.x % width;
    row_ = blockIdx.x / row_blocks;
    exists = channel < in.channels;
    channel_ = min(channel, in.channels - 1);
  }

  // This thread's element `index` of a [batch, count, channels] array.
  template <class Element>
  __device__ Element* at(Element* array, int64_t count, int64_t index = 0) const {
    return array + (row_ * count + index) * in_.channels + channel_;
  }
  template <class Element>
  __device__ Element* record(Element* records, int chunk) const {
    return at(records, kStateParts * (chunks + 1), kStateParts * chunk);
  }

  __device__ ChunkFlags flags(const uint32_t* words, int chunk) const {
    return chunk_flags(words ? at(words, chunks, chunk) : nullptr, chunk, in_.time);
  }

  // Padding reads as 0.
  template <class T>
  __device__ void load(float (&to)[kChunkTokens], const void* tensor, int chunk,
                       ChunkFlags flags) const {
    const T* from = at(static_cast<const T*>(tensor), in_.time, chunk * kChunkTokens);
    T raw[kChunkTokens];
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t)
      raw[t] = flags.real() >> t & 1 ? from[t * int64_t{in_.channels}] : T{};
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) to[t] = to_float(raw[t]);
  }

  // Each thread asks for another token of the chunk, since a line holds many channels.
  template <class T>
  __device__ void prefetch(const void* tensor, int chunk) const {
    const int token = chunk * kChunkTokens + threadIdx.x % kChunkTokens;
    if (token >= 0 && token < in_.time)
      ptx::prefetch_to_l2(at(static_cast<const T*>(tensor), in_.time, token));
  }

  template <class T>
  __device__ void store(void* tensor, int chunk, ChunkFlags flags,
                        const float (&from)[kChunkTokens]) const {
    if (!exists || chunk < 0) return;
    T* to = at(static_cast<T*>(tensor), in_.time, chunk * kChunkTokens);
    const int count = flags.any() ? in_.time - chunk * kChunkTokens : kChunkTokens;
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      if (t < count) to[t * int64_t{in_.channels}] = from_float<T>(from[t]);
    }
  }

  // Returns `carry` joined with the items of all earlier positions, and joins all of them to it.
  template <class Item, class Join>
  __device__ Item scan(Item own, Item& carry, Join join) const {
    static_assert(sizeof(Item) == sizeof(Quad));
    auto* sides = static_cast<Item(*)[kThreads]>(ptx::dynamic_shared_memory());
    if (position == 0) own = join(carry, own);
    int side = 0;
    for (int distance = width;; distance *= 2, side ^= 1) {
      sides[side][threadIdx.x] = own;
      __syncthreads();
      if (distance == kThreads) break;
      if (static_cast<int>(threadIdx.x) >= distance)
        own = join(sides[side][threadIdx.x - distance], own);
    }
    const Item before = position == 0 ? carry : sides[side][threadIdx.x - width];
    carry = sides[side][kThreads - width + threadIdx.x % width];
    __syncthreads();
    return before;
  }

  const int width, position, positions, chunks;
  bool exists;  // Spare threads repeat the last channel, and write nothing.

 private:
  const Inputs& in_;
  int64_t row_;
  int channel_;
};

// Compiles `work(flags)` a second time, for the usual chunk that has none.
template <class Work>
__device__ inline void with_flags(ChunkFlags flags, Work work) {
  flags.any() ? work(flags) : work(ChunkFlags{0});
}

template <class Call>
cudaError_t launch_scan(void (*kernel)(Call, int), const Call& call, cudaStream_t stream) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const Inputs& in = call.inputs;
  const auto blocks = [&](int width) { return in.batch * ((in.channels + width - 1) / width); };
  constexpr int kLeastWidth = 16;  // One sector of 16-bit elements.
  int width = kThreads;
  while (width > kLeastWidth && kThreads / width * kChunkTokens < in.time &&
         (2 * blocks(width) < 3 * device.multiprocessors || width / 2 >= in.channels)) {
    width /= 2;
  }
  return launch(kernel, dim3(blocks(width)), kThreads, shared_bytes<ScanMemory>(), stream, call,
                width);
}

}  // namespace jax_rwkv::wkv4

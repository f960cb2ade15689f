// One head's sequence, chunk by chunk: which tokens count, and their copies to and from tiles.
#pragma once

#include "kernels/common/flags.cuh"
#include "kernels/common/tiles.cuh"
#include "kernels/matrix_state/call.h"

namespace jax_rwkv {

// A token's place in a [B, T, H] tensor.
struct Gate {
  int64_t offset;
  bool exists, real;
};

// A thread's share in moving one chunk between [B, T, H, N] tensors and tiles, in a block of 2 N
// threads. A thread always moves the same pieces, so it may refill a tile that it has just drained
// without a barrier.
template <int N>
struct ChunkMover {
  static constexpr int kRowThreads = N / 8;
  __device__ static int own_row() { return threadIdx.x / kRowThreads; }

  // Padding arrives as zeros, whatever the tensor holds.
  template <class Element>
  __device__ void fetch(Tile<Element, N>& tile, const void* tensor) const {
    for_pieces<Element>([&](int piece) { fetch_piece(tile, tensor, piece); });
  }

  template <class Element>
  __device__ void fetch_piece(Tile<Element, N>& tile, const void* tensor, int piece) const {
    // A row of half a line shares it with the next head's, which then need not wait for it.
    const auto copy = sizeof(Element) * N < 128 ? ptx::copy_with_line : ptx::copy_async;
    copy(&tile.piece(row, piece), piece_in<Element>(tensor, piece), real);
  }

  template <class Element>
  __device__ void prefetch(const Tile<Element, N>&, const void* tensor) const {
    for_pieces<Element>([&](int piece) {
      if (piece % 8 == 0) ptx::prefetch_to_l2(piece_in<Element>(tensor, piece));
    });
  }

  // Padding leaves as zeros, whatever the tile holds.
  template <class Element>
  __device__ void drain(void* tensor, Tile<Element, N>& tile) const {
    for_pieces<Element>([&](int piece) {
      uint4 value{};
      if (real) value = tile.piece(row, piece);
      if (exists) *piece_in<Element>(tensor, piece) = value;
    });
  }

  // For a [batch, heads, N] array that holds the same row for every token.
  __device__ ChunkMover timeless() const { return {row, int64_t{blockIdx.x} * N, exists, real}; }

  // For a tensor that a group of heads shares.
  __device__ ChunkMover grouped() const { return {row, group_offset, exists, real}; }

  template <class Element>
  __device__ uint4* piece_in(const void* tensor, int piece) const {
    const int64_t bytes =
        offset * sizeof(Element) + piece * sizeof(uint4);  // Once for all tensors.
    return reinterpret_cast<uint4*>(static_cast<char*>(const_cast<void*>(tensor)) + bytes);
  }

  template <class Element, class Visit>
  __device__ static void for_pieces(Visit visit) {
#pragma unroll
    for (int first = 0; first < Tile<Element, N>::kRowPieces; first += kRowThreads) {
      visit(first + threadIdx.x % kRowThreads);
    }
  }

  int row;
  int64_t offset;
  bool exists, real;
  int64_t group_offset;
  // One warp moves the gates, and each of its halves has all the tokens.
  bool moves_gates;
  Gate gate;
};

enum Direction { kForward, kBackward };

// The sequence of the (batch row, head) that this block works on.
template <int N>
class HeadSequence {
 public:
  __device__ explicit HeadSequence(const Sequences& all)
      : time_(all.time),
        stride_(int64_t{all.heads} * N),
        origin_(blockIdx.x / all.heads * stride_ * all.time + blockIdx.x % all.heads * N),
        group_stride_(int64_t{all.heads / all.group} * N),
        group_origin_(blockIdx.x / all.heads * group_stride_ * all.time +
                      blockIdx.x % all.heads / all.group * N),
        flags_(all.flags ? all.flags + int64_t{blockIdx.x} * count(kChunkTokens) : nullptr) {}

  // How many stretches of `tokens` cover the sequence.
  __device__ int count(int tokens) const { return (time_ + tokens - 1) / tokens; }

  __device__ int64_t offset(int token) const { return origin_ + token * stride_; }

  __device__ ChunkFlags flags(int chunk) const {
    return chunk_flags(flags_ ? flags_ + chunk : nullptr, chunk, time_);
  }

  __device__ ChunkMover<N> mover(int chunk, ChunkFlags flags,
                                 int row = ChunkMover<N>::own_row()) const {
    const int token = chunk * kChunkTokens + row;
    const int gate_row = lane_index() % kChunkTokens, gated = chunk * kChunkTokens + gate_row;
    return {
        row,
        offset(token),
        token < time_,
        (flags.real() >> row & 1) != 0,
        group_origin_ + token * group_stride_,
        (~chunk & (kSlices<N> - 1)) == warp_index(),
        {int64_t(uint64_t(offset(gated)) / N), gated < time_, (flags.real() >> gate_row & 1) != 0}};
  }

 private:
  int time_;
  int64_t stride_, origin_, group_stride_, group_origin_;
  const uint32_t* flags_;
};

// The flags of 32 chunks from `first` on, one in each lane, so that they can be read well ahead.
template <Direction kDirection>
class FlagWindow {
 public:
  template <int N>
  __device__ FlagWindow(const HeadSequence<N>& sequence, int first)
      : own_(sequence.flags(kDirection == kForward ? first + lane_index() : first - lane_index())) {
  }

  __device__ explicit FlagWindow(ChunkFlags own) : own_(own) {}

  __device__ ChunkFlags operator[](int steps) const {
    return {__shfl_sync(kWholeWarp, own_.bits, steps)};
  }

 private:
  ChunkFlags own_;
};

// The whole block asks for something in global memory.
template <class Whole>
__device__ inline void prefetch_whole(const Whole& whole) {
  constexpr int kLineBytes = 128, kBytes = sizeof(Whole);
  for (int at = threadIdx.x * kLineBytes; at < kBytes; at += blockDim.x * kLineBytes) {
    ptx::prefetch_to_l2(reinterpret_cast<const char*>(&whole) + at);
  }
}

// This block's part of a [batch, heads, size] array, which may be null.
template <class Element>
__device__ inline Element* of_this_head(Element* array, int64_t size) {
  return array ? array + blockIdx.x * size : nullptr;
}

}  // namespace jax_rwkv

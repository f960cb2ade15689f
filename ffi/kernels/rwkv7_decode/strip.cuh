// A few rows times 128 columns of a matrix, streamed through a ring of tiles in shared memory.
//
// A warp owns 32 columns, as the rows of its tensor-core products, and half of each tile's inputs.
// A scheduler has only two warps, so the loop's length in instructions bounds the speed.
#pragma once

#include "kernels/rwkv7_decode/products.cuh"

namespace jax_rwkv::rwkv7_decode {

constexpr int kWarpColumns = 32, kHalves = 2;
constexpr int kThreads = 32 * kHalves * kStripColumns / kWarpColumns;

template <int kRows>
using StripSums = float[kRows][kStripColumns + 4];  // Padded against bank conflicts.

// Weight is T, or uint8_t beside bfloat16.
template <class T, class Weight, int kRows>
class Strip {
 public:
  __device__ Strip(const Product& product, int rows, const Task& task)
      : length_(task.end - task.begin),
        pitch_(product.matrix.outputs * sizeof(Weight)),
        x_pitch_(product.matrix.inputs),
        rows_left_(rows - x_row()),
        bytes_(min(kStripColumns, product.matrix.outputs - task.first_column) * sizeof(Weight)),
        origin_(static_cast<const char*>(product.matrix.values) + int64_t{task.begin} * pitch_ +
                task.first_column * sizeof(Weight)),
        weights_(origin_ + line() * pitch_ + 16 * piece()),
        x_(static_cast<const T*>(product.input.x) + x_row() * x_pitch_ + task.begin +
           8 * x_piece()),
        lines_left_(16 * piece() < bytes_ ? length_ - line() : 0),
        x_left_(length_ - 8 * x_piece()) {}

  // Waits for the previous kernel on the way, then calls `once_ready`. Leaves each half's StripSums
  // in shared memory. Beside strips of more bytes it is `shallow`, so that all end together.
  template <class Call>
  __device__ void multiply(bool shallow, Call once_ready) {
    const int stages = shallow ? kShallowStages : kStages;
    const int tiles = ceil_div(length_, kStageInputs), ahead = min(tiles, stages - 1);
    const int release = tiles - ceil_div(kReleaseTiles, kTiles);
    Stage* const ring = static_cast<Stage*>(ptx::dynamic_shared_memory());
    if (release <= 0) ptx::release_next_kernel();
    // A tile at a time: a long queue at the memory would hold up the small kernel that is running.
#pragma unroll 1
    for (int tile = 0; tile < ahead; ++tile) {
      ptx::wait_for_copies<kIsByte && kTiles == 1>();
#pragma unroll
      for (Tile& each : ring[tile]) fetch_weights(each);
      ptx::commit_copies();
    }
    if (tiles <= 2 * stages) prefetch_from(ahead * kStageInputs);
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int tile = 0; tile < stages - 1; ++tile) {
#pragma unroll
      for (Tile& each : ring[tile])
        if (tile < ahead) fetch_x(each);
      ptx::commit_copies();
    }
    once_ready();

    float sums[2][kRows / 8][4] = {};
    int current = 0, free = stages - 1;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if (tile == release) ptx::release_next_kernel();
      shallow ? ptx::wait_for_copies<kShallowStages - 2>() : ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      if (tile + stages - 1 < tiles) {
#pragma unroll
        for (Tile& each : ring[free]) fetch_weights(each), fetch_x(each);
      }
      ptx::commit_copies();
#pragma unroll
      for (const Tile& each : ring[current]) accumulate(each, sums);
      free = current, current = current + 1 < stages ? current + 1 : 0;
    }
    __syncthreads();

    auto* shared = static_cast<StripSums<kRows>*>(ptx::dynamic_shared_memory());
    const int g = lane_index() / 4, q = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int slice = i % 2, element = i / 2 % 4, rows = i / 8;
      const int column = 16 * slice + (kIsByte ? 2 * g + element / 2 : g + 8 * (element / 2));
      shared[half()][8 * rows + 2 * q + element % 2][kWarpColumns * group() + column] =
          sums[slice][rows][element];
    }
    __syncthreads();
  }

 private:
  static constexpr bool kIsByte = sizeof(Weight) == 1;
  static constexpr int kPieces = kStripColumns * sizeof(Weight) / 16;
  static constexpr int kLinesAtOnce = kThreads / kPieces, kRowsAtOnce = kThreads / 8;

  // Piece p of a line lies at p ^ (line % 8), which spreads ldmatrix over the banks.
  struct Tile {
    uint4 weights[kTileInputs][kPieces];
    uint4 x[kRows][kTileInputs / 8];
  };
  // A turn of the loop costs more than a tile of bytes is worth.
  static constexpr int kTiles = kIsByte && kRows <= 16 ? 2 : 1, kStageInputs = kTiles * kTileInputs;
  using Stage = Tile[kTiles];
  static constexpr int kStages = kRingBytes / sizeof(Stage);
  static constexpr int kShallowStages = std::min(kStages, 1 + 4 / kTiles);
  static_assert(kHalves * sizeof(StripSums<kRows>) <= kRingBytes && kTileInputs == 32 * kHalves);

  // What a thread copies.
  __device__ static int line() { return threadIdx.x / kPieces; }
  __device__ static int piece() { return threadIdx.x % kPieces; }
  __device__ static int x_row() { return threadIdx.x / 8; }
  __device__ static int x_piece() { return threadIdx.x % 8; }
  // What a warp multiplies.
  __device__ static int group() { return warp_index() / kHalves; }
  __device__ static int half() { return warp_index() % kHalves; }

  __device__ void fetch_weights(Tile& to) {
#pragma unroll
    for (int first = 0; first < kTileInputs; first += kLinesAtOnce) {
      ptx::copy_streaming(&to.weights[first + line()][piece() ^ line() % 8], weights_,
                          first < lines_left_);
      weights_ += kLinesAtOnce * pitch_;
    }
    lines_left_ -= kTileInputs;
  }

  __device__ void fetch_x(Tile& to) {
    if (x_row() >= kRows) return;
#pragma unroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      ptx::copy_async(&to.x[first + x_row()][x_piece() ^ x_row() % 8], x_ + first * x_pitch_,
                      (first < rows_left_) & (x_left_ > 0));
    }
    x_ += kTileInputs, x_left_ -= kTileInputs;
  }

  __device__ void prefetch_from(int first) const {
    constexpr int kCacheLine = 128, kPerInput = 16 * kPieces / kCacheLine;
    const int offset = threadIdx.x % kPerInput * kCacheLine;
    const int end = offset < bytes_ ? length_ : 0;
    for (int input = first + threadIdx.x / kPerInput; input < end; input += kThreads / kPerInput) {
      ptx::prefetch_to_l2(origin_ + int64_t{input} * pitch_ + offset);
    }
  }

  // A slice of 16 of the warp's columns, as a left operand for each 16 of its inputs.
  __device__ static void load_weights(const Tile& tile, int slice, uint32_t (&left)[2][4]) {
    const int lane = lane_index(), first = 32 * half(), place = 2 * group() + slice;
    if constexpr (kIsByte) {
      // Read as pairs of columns: the even ones become rows 0 to 7, the odd ones 8 to 15.
      uint32_t pairs[4];
      ptx::ldmatrix<true>(pairs, &tile.weights[first + lane][place ^ lane % 8]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i / 2][2 * (i % 2)] = mm8::centred_pair(pairs[i] & 0x00ff00ff);
        left[i / 2][2 * (i % 2) + 1] = mm8::centred_pair(__byte_perm(pairs[i], 0, 0x4341));
      }
    } else {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const int input = first + 16 * step + 8 * (lane / 16) + lane % 8;
        ptx::ldmatrix<true>(left[step],
                            &tile.weights[input][(2 * place + lane / 8 % 2) ^ lane % 8]);
      }
    }
  }

  __device__ static void accumulate(const Tile& tile, float (&sums)[2][kRows / 8][4]) {
    const int lane = lane_index();
    uint32_t left[2][2][4], right[4];
    load_weights(tile, 0, left[0]);
    load_weights(tile, 1, left[1]);
#pragma unroll
    for (int rows = 0; rows < kRows / 8; ++rows) {
      ptx::ldmatrix<false>(right, &tile.x[8 * rows + lane % 8][(4 * half() + lane / 8) ^ lane % 8]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slice = i % 2, step = i / 2;
        constexpr auto mma = kIsBFloat16<T> ? ptx::mma : ptx::mma_float16;
        mma(sums[slice][rows], left[slice][step], right[2 * step], right[2 * step + 1]);
      }
    }
  }

  const int length_, pitch_, x_pitch_, rows_left_, bytes_;
  const char* const origin_;
  const char* weights_;
  const T* x_;
  int lines_left_, x_left_;
};

}  // namespace jax_rwkv::rwkv7_decode

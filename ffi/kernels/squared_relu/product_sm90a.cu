// A matrix product whose result meets the squared ReLU, or its slope, before it reaches memory.
//
// Work: a block per multiprocessor. Two share each tile of 256 x 256, and take tile after tile.
// Cost: bound by the tensor cores. They do not wait for a tile to be written: it stays in
//       registers, rounded, and leaves a quarter at a time while the next is summed.
#include "kernels/common/launch.cuh"
#include "kernels/common/ring.cuh"
#include "kernels/common/tiles.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/squared_relu/launch.h"

namespace jax_rwkv::squared_relu {
namespace {

using namespace hopper;

constexpr int kTile = 256, kPair = 2, kStages = 4, kThreads = 3 * 128, kQuarters = kTile / kBoxSize;
constexpr int kBandTiles = 8;  // Tiles run down bands of so many, whose x stays in L2.

struct Arguments {
  BoxMap x, matrix;
  ProductCall call;
};

template <class T, bool kSlope>
struct Shared {
  Ring<T, kTile, kAlongLines, kSlope ? kAlongLines : kAcrossLines, kStages, kPair> ring;
  HalfTile<kBoxSize> leaving[kMultiplyingWarps];
};

struct Corner {
  int row, column;
};

// Calls visit(corner) for each of this block's halves of a tile.
template <class Visit>
__device__ inline void for_tiles(const ProductCall& call, Visit visit) {
  const int down = ceil_div(call.rows, kTile), across = ceil_div(call.outputs, kTile);
#pragma unroll 1
  for (int tile = blockIdx.x / kPair; tile < down * across; tile += gridDim.x / kPair) {
    const int top = tile / (kBandTiles * across) * kBandTiles, height = min(kBandTiles, down - top);
    const int place = tile - top * across;
    visit(Corner{(top + place % height) * kTile + block_in_cluster() * kLeftRows,
                 place / height * kTile});
  }
}

// A warp's 16 rows of a finished tile.
template <class T, bool kSlope>
class Rows {
 public:
  __device__ explicit Rows(const ProductCall& call) : call_(call) {}

  __device__ void take(Corner corner, const float (&sums)[kTile / 2]) {
    const int row = corner.row + kFragmentSize * warp_index() + lane_index() / 8;
    const int column = corner.column + 8 * (lane_index() % 8);
    start_ = int64_t{row} * call_.outputs + column;
    rows_left_ = call_.rows - row, columns_left_ = call_.outputs - column;
#pragma unroll
    for (int slice = 0; slice < kSlices<kTile>; ++slice) {
      slices_[slice] = pack<T>(accumulator_of([&](int i) { return sums[8 * slice + i]; }));
    }
  }

  __device__ void prepare(int quarter, HalfTile<kBoxSize>& staged) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlices<kBoxSize>; ++i) {
      store(staged, i, slices_[quarter * kSlices<kBoxSize> + i]);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kSlope; ++i) {
      if (has(quarter, i))
        squares_[i] = __ldcs(piece_of(const_cast<void*>(call_.squares), quarter, i));
    }
  }

  __device__ void write(int quarter, int i, HalfTile<kBoxSize>& staged) {
    const uint4 rounded = staged.piece(4 * i + lane_index() / 8, lane_index() % 8);
    const Piece sums = as_piece(rounded), squares = as_piece(squares_[i]);
    const Piece y = Piece::of([&](int c) {
      if constexpr (kSlope) return sums[c] * (2.0f * ptx::square_root(squares[c]));
      const float kept = ptx::max_or_nan(sums[c], 0.0f);
      return kept * kept;
    });
    if (has(quarter, i)) {
      __stcs(piece_of(call_.y, quarter, i), uint4{y.words[0], y.words[1], y.words[2], y.words[3]});
    }
  }

 private:
  using Piece = Packed<T, 8>;

  __device__ static Piece as_piece(const uint4& x) { return {{x.x, x.y, x.z, x.w}}; }

  // Of a quarter, a lane has 16 bytes of every fourth row.
  __device__ bool has(int quarter, int i) const {
    return 4 * i < rows_left_ && quarter * kBoxSize < columns_left_;
  }
  __device__ uint4* piece_of(void* array, int quarter, int i) const {
    T* const row = static_cast<T*>(array) + start_ + int64_t{4 * i} * call_.outputs;
    return reinterpret_cast<uint4*>(row + quarter * kBoxSize);
  }

  const ProductCall& call_;
  int64_t start_ = 0;
  int rows_left_ = 0, columns_left_ = 0;
  Fragment slices_[kSlices<kTile>] = {};
  uint4 squares_[4] = {};
};

template <class T, bool kSlope>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Arguments arguments) {
  const ProductCall& call = arguments.call;
  auto& shared = *static_cast<Shared<T, kSlope>*>(shared_memory_for_boxes());
  auto& ring = shared.ring.start();
  const int steps = ceil_div(call.inputs, kBoxSize);
  Turn turn{};

  if (warp_index() >= kMultiplyingWarps) {
    set_registers<24, false>();
    if (warp_index() == kMultiplyingWarps) {
      for_tiles(call, [&](Corner corner) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, turn = ring.after(turn)) {
          ring.fetch_left(turn, arguments.x, corner.row, step * kBoxSize, Reuse::kLikely);
          ring.fetch_right(turn, arguments.matrix, corner.column, step * kBoxSize);
        }
      });
    }
  } else {
    set_registers<240, true>();
    auto& staged = shared.leaving[warp_index()];
    Rows<T, kSlope> finished(call);
    float sums[kTile / 2] = {};
    for_tiles(call, [&](Corner corner) {
      ring.multiply(turn, sums, true);
      int step = 1;
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        finished.prepare(quarter, staged);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // In the quarter's second half, by when the squares have come, and a step apart.
          const int end = (8 * quarter + 5 + i) * steps / (8 * kQuarters) - 1;
#pragma unroll 1
          for (; step < end; ++step) ring.multiply(turn, sums, false);
          finished.write(quarter, i, staged);
        }
      }
      if (step < steps) ring.multiply(turn, sums, false);
      ring.finish(turn, sums);
      finished.take(corner, sums);
    });
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      finished.prepare(quarter, staged);
#pragma unroll
      for (int i = 0; i < 4; ++i) finished.write(quarter, i, staged);
    }
  }
  ring.sync();
}

template <class T, bool kSlope>
cudaError_t start(const ProductCall& call, cudaStream_t stream) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  Arguments arguments{{}, {}, call};
  if (const cudaError_t status = describe(arguments.x, call.x, call.rows, call.inputs))
    return status;
  const auto [lines, columns] =
      kSlope ? std::pair{call.outputs, call.inputs} : std::pair{call.inputs, call.outputs};
  if (const cudaError_t status = describe(arguments.matrix, call.matrix, lines, columns)) {
    return status;
  }
  const int tiles = ceil_div(call.rows, kTile) * ceil_div(call.outputs, kTile);
  const int pairs = std::min(tiles, std::max(device.multiprocessors / kPair, 1));
  return launch<false, kPair>(product_kernel<T, kSlope>, dim3(kPair * pairs), kThreads,
                              sizeof(Shared<T, kSlope>), stream, arguments);
}

}  // namespace

cudaError_t product(const ProductCall& call, cudaStream_t stream) {
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    return call.squares ? start<T, true>(call, stream) : start<T, false>(call, stream);
  });
}

}  // namespace jax_rwkv::squared_relu

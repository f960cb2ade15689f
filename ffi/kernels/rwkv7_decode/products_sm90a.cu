// The products of more rows than mma.sync keeps up with, on Hopper's warpgroups.
//
// Work: as in products.cu. The strip is the left side, so that the rows may be few. From 65 rows
//       on, two strips share their input, or L2 could not deliver it.
// Cost: bound by the weights' bytes; at 256 rows, the tensor cores are not far behind.
#include "kernels/common/ring.cuh"
#include "kernels/common/tiles.cuh"
#include "kernels/rwkv7_decode/products.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

using namespace hopper;
static_assert(kLeftRows == kStripColumns && kBoxSize == kTileInputs);

constexpr int kThreads = 32 * (kMultiplyingWarps + 1);

struct Arguments {
  BoxMap matrices[kMaxProducts], inputs[kMaxProducts];
  ProductsCall call;
};

template <int kRows>
constexpr int kCluster = kRows > kBoxSize ? 2 : 1;
template <int kRows>
constexpr int kStages = kRows == 128 ? 6 : 4;

template <class T, int kRows>
using StripRing = Ring<T, kRows, kAcrossLines, kAlongLines, kStages<kRows>, kCluster<kRows>>;

template <class T, int kRows>
__device__ inline void fetch(StripRing<T, kRows>& ring, const Arguments& arguments,
                             const Task& task, int tiles) {
  const BoxMap &matrix = arguments.matrices[task.product], &x = arguments.inputs[task.product];
  const auto weights = [&](Turn turn, int tile) {
    ring.fetch_left(turn, matrix, task.first_column, task.begin + tile * kTileInputs, Reuse::kNone);
  };
  const int ahead = min(tiles, kStages<kRows>);
  prefetch_map(x);
  for (int tile = 0; tile < ahead; ++tile) weights({tile}, tile);
  ptx::wait_for_previous_kernel();
  Turn turn{};
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile, turn = ring.after(turn)) {
    if (tile >= ahead) weights(turn, tile);
    ring.fetch_right(turn, x, 0, task.begin + tile * kTileInputs);
  }
}

template <class T, int kRows>
__device__ inline void write(const ProductsCall& call, const Task& task,
                             const float (&sums)[kRows / 2]) {
  const Product& product = call.products[task.product];
  const int rows = call.rows;
  auto* tiles = static_cast<HalfTile<kStripColumns>*>(shared_memory_for_boxes());
#pragma unroll
  for (int tile = 0; tile < kSlices<kRows>; ++tile) {
    store_transposed<T>(tiles[tile], warp_index(),
                        accumulator_of([&](int i) { return sums[8 * tile + i]; }));
  }
  ptx::sync_group(1, 32 * kMultiplyingWarps);
  const int line = threadIdx.x / 16, piece = threadIdx.x % 16, outputs = product.matrix.outputs;
  const int column = task.first_column + 8 * piece;
  T* const to = static_cast<T*>(product.partial_sums ? product.partial_sums : product.output.x) +
                (task.split * rows + line) * outputs + column;
  const auto write_rows = [&](auto function) {
#pragma unroll 4
    for (int tile = 0; 16 * tile + line < rows; ++tile) {
      function(Packed<T, 8>::load(reinterpret_cast<T*>(&tiles[tile].piece(line, piece))))
          .store(to + 16 * tile * outputs);
    }
  };
  if (column >= outputs || 8 * piece >= product.strip_columns) return;
  const Activation activation = product.activation;
  if (activation == Activation::kNone || activation == Activation::kSquaredRelu) {
    return write_rows([](auto y) { return y; });
  }
  write_rows([&](auto y) { return y.of([&](int i) { return activate(activation, y[i]); }); });
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, kRows > 64 ? 1 : 2)
    products_kernel(const __grid_constant__ Arguments arguments) {
  const ProductsCall& call = arguments.call;
  const Task task = task_of<kCluster<kRows>>(call);
  const int tiles = ceil_div(task.end - task.begin, kTileInputs);
  auto& ring = StripRing<T, kRows>::start();

  float sums[kRows / 2] = {};
  if (warp_index() == kMultiplyingWarps) {
    fetch<T, kRows>(ring, arguments, task, tiles);
    ptx::release_next_kernel();
  } else {
    const bool has_columns = 16 * warp_index() < call.products[task.product].strip_columns;
    Turn turn{};
    for (int tile = 0; !has_columns && tile < tiles; ++tile) ring.skip(turn);
    if (!has_columns) ptx::release_next_kernel();
#pragma unroll 1
    for (int tile = 0; has_columns && tile < tiles; ++tile) {
      if (tile == max(tiles - kReleaseTiles, 0)) ptx::release_next_kernel();
      ring.multiply(turn, sums, tile == 0);
    }
    finish_products(sums);
    ptx::wait_for_previous_kernel();
  }
  ring.sync();
  if (warp_index() == kMultiplyingWarps) return;

  // The others are applied after the rounding, in a loop that is not unrolled.
  if (call.products[task.product].activation == Activation::kSquaredRelu) {
#pragma unroll
    for (float& sum : sums) sum = activate(Activation::kSquaredRelu, sum);
  }
  write<T, kRows>(call, task, sums);
}

template <class T, int kRows>
cudaError_t start(const Arguments& arguments, cudaStream_t stream) {
  return launch_in_chain<true, kCluster<kRows>>(
      products_kernel<T, kRows>, blocks_of<kCluster<kRows>>(arguments.call), kThreads,
      sizeof(StripRing<T, kRows>), stream, arguments);
}

}  // namespace

cudaError_t products_on_warpgroups(const ProductsCall& call, cudaStream_t stream) {
  Arguments arguments{{}, {}, call};
  for (int i = 0; i < call.count; ++i) {
    const Matrix& matrix = call.products[i].matrix;
    const void* x = call.products[i].input.x;
    if (const cudaError_t status = describe(arguments.inputs[i], x, call.rows, matrix.inputs))
      return status;
    if (const cudaError_t status =
            describe(arguments.matrices[i], matrix.values, matrix.inputs, matrix.outputs))
      return status;
  }
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    const auto chosen = call.rows <= 64    ? start<T, 64>
                        : call.rows <= 128 ? start<T, 128>
                                           : start<T, 256>;
    return chosen(arguments, stream);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

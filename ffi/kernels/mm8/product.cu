// The product with a uint8 matrix, in the terms of terms.cuh.
//
// scale_rows  a block per chunk of a row of x: rounds x * ry to bfloat16, and takes three sums.
// multiply    a block per tile of y and stretch of the inputs. Bytes stream through shared memory
//             and become bfloat16 in registers, so the dequantised matrix never exists.
// decode      both of those in one launch, for a few rows.
// add_splits  where a tile took several blocks, adds their sums in a fixed order.
//
// Cost: bound by memory for a few rows, where each byte is read once; then by the tensor cores.
#include "kernels/common/launch.cuh"
#include "kernels/mm8/decode.cuh"
#include "kernels/mm8/tiling.cuh"

namespace jax_rwkv::mm8 {
namespace {

constexpr int kRowThreads = 256, kSumThreads = 128;

template <class T>
__global__ void __launch_bounds__(kRowThreads) scale_rows(const ProductCall call) {
  constexpr int kOwned = kChunkInputs / kRowThreads;
  ptx::release_next_kernel();
  const T* row = static_cast<const T*>(call.x) + int64_t{blockIdx.y} * call.inputs;
  BFloat16* high = call.scaled + int64_t{blockIdx.y} * call.padded_inputs;
  BFloat16* low = high + int64_t{call.rows} * call.padded_inputs;
  const int64_t first = int64_t{blockIdx.x} * kChunkInputs + threadIdx.x;
  float x[kOwned], ry[kOwned], my[kOwned];
  RowTerms own{};
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    const int64_t input = first + i * kRowThreads, existing = input < call.inputs ? input : 0;
    x[i] = to_float(row[existing]), ry[i] = call.ry[existing], my[i] = call.my[existing];
  }
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    const int64_t input = first + i * kRowThreads;
    if (input >= call.inputs) x[i] = 0.0f;
    const float exact = x[i] * ry[i];
    const BFloat16 leading = from_float<BFloat16>(exact);
    const BFloat16 rest = from_float<BFloat16>(kIsFloat32<T> ? exact - to_float(leading) : 0.0f);
    if (input < call.padded_inputs) high[input] = leading;
    if (input < call.padded_inputs && kIsFloat32<T>) low[input] = rest;
    add_input(own, x[i], ry[i], my[i], to_float(leading) + to_float(rest));
  }
  auto& sums = *static_cast<BlockSums<3>*>(ptx::dynamic_shared_memory());
  sums.add({own.scaled, own.offset, own.sum});
  if (threadIdx.x == 0) {
    call.terms[blockIdx.y * call.chunks + blockIdx.x] = {sums.total(0), sums.total(1),
                                                         sums.total(2)};
  }
}

// A row's terms count once, in the first of the blocks that add up to it.
__device__ inline RowTerms terms_of(const ProductCall& call, int row) {
  RowTerms all{};
  const int chunks = blockIdx.y == 0 ? call.chunks : 0;
#pragma unroll 4
  for (int i = 0; i < chunks; ++i) all = all + call.terms[row * call.chunks + i];
  return all;
}

// Turns a block's products into its tile of y.
template <class Tiling>
__device__ inline void store_tile(const ProductCall& call, const typename Tiling::WarpSums& sums,
                                  int first_row, int first_column) {
  struct Factors {
    RowTerms rows[Tiling::kRows];
    float rx[Tiling::kColumns], mx[Tiling::kColumns];
  };
  auto& factors = *static_cast<Factors*>(ptx::dynamic_shared_memory());
  const int rows = call.rows - first_row, columns = call.outputs - first_column;
  __syncthreads();  // The factors take the stages' place.
  static_assert(Tiling::kThreads == Tiling::kColumns && Tiling::kThreads >= Tiling::kRows);
  const int own = threadIdx.x;
  factors.rx[own] = own < columns ? call.rx[first_column + own] : 0.0f;
  factors.mx[own] = own < columns ? call.mx[first_column + own] : 0.0f;
  if (own < min(rows, Tiling::kRows)) factors.rows[own] = terms_of(call, first_row + own);
  __syncthreads();
  with_destination(call, [&](auto* y, int64_t stride) {
    y += first_row * stride + first_column;
    sums.for_pairs([&](int row, int column, float even, float odd) {
      if (row >= rows || column >= columns) return;
      const RowTerms terms = factors.rows[row];
      store_pair(y + row * stride + column,
                 output_of(even, terms, factors.rx[column], factors.mx[column]),
                 output_of(odd, terms, factors.rx[column + 1], factors.mx[column + 1]));
    });
  });
}

// Block x is a tile of y, rows fastest so that they share the bytes in L2; y is (part, split).
template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads) multiply(const ProductCall call, int splits) {
  using Stage = typename Tiling::Stage;
  constexpr int kStages = Tiling::kStages, kDepth = Tiling::kDepth;
  ptx::release_next_kernel();
  Stage* stages = static_cast<Stage*>(ptx::dynamic_shared_memory());
  const int row_tiles = ceil_div(call.rows, Tiling::kRows);
  const int first_row = blockIdx.x % row_tiles * Tiling::kRows;
  const int first_column = blockIdx.x / row_tiles * Tiling::kColumns;
  const int part = blockIdx.y / splits, split = blockIdx.y % splits;
  const int64_t all_steps = ceil_div(call.inputs, kDepth);
  const int begin = all_steps * split / splits, steps = all_steps * (split + 1) / splits - begin;

  const auto fetch_bytes = [&](int step) {
    if (step < steps)
      stages[step % kStages].fetch_bytes(call, (begin + step) * kDepth, first_column);
  };
  const auto fetch_rows = [&](int step) {
    if (step < steps)
      stages[step % kStages].fetch_rows(call, (begin + step) * kDepth, part, first_row);
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch_bytes(step);
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch_rows(step);

  typename Tiling::WarpSums sums{};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch_bytes(step + kStages - 1);
    fetch_rows(step + kStages - 1);
    sums.add(stages[step % kStages]);
  }

  store_tile<Tiling>(call, sums, first_row, first_column);
}

__global__ void __launch_bounds__(kSumThreads) add_splits(const ProductCall call, int count) {
  const int row = blockIdx.y, column = blockIdx.x * kSumThreads + threadIdx.x;
  if (column >= call.outputs) return;
  ptx::wait_for_previous_kernel();
  float sum = 0.0f;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    sum += call.partial_sums[(int64_t{i} * call.rows + row) * call.padded_outputs + column];
  }
  with_outputs(call, [&](auto* y) {
    y[int64_t{row} * call.outputs + column] = from_float<std::decay_t<decltype(*y)>>(sum);
  });
}

// Runs `kernel` on every tile of y, with the inputs split as far as that helps to fill the GPU.
template <class Shape, bool kEarly>
cudaError_t launch_split(void (*kernel)(ProductCall, int), int bytes, ProductCall call,
                         cudaStream_t stream) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const int tiles = ceil_div(call.rows, Shape::kRows) * ceil_div(call.outputs, Shape::kColumns);
  const int room = device.resident_blocks(Shape::kThreads, bytes) / (tiles * call.parts);
  const int splits = std::clamp(room, 1, call.max_splits), count = call.parts * splits;
  if (count == 1 && call.outputs % 2 == 0) call.partial_sums = nullptr;
  const cudaError_t status =
      launch<kEarly>(kernel, dim3(tiles, count), Shape::kThreads, bytes, stream, call, splits);
  if (status || !call.partial_sums) return status;
  return launch<true>(add_splits, dim3(ceil_div(call.outputs, kSumThreads), call.rows), kSumThreads,
                      0, stream, call, count);
}

template <class Tiling>
cudaError_t launch_tiles(const ProductCall& call, cudaStream_t stream) {
  const int bytes = shared_bytes<typename Tiling::Stage[Tiling::kStages]>();
  return launch_split<Tiling, true>(multiply<Tiling>, bytes, call, stream);
}

}  // namespace

cudaError_t product(const ProductCall& call, cudaStream_t stream) {
  if (Decoding::takes(call)) {
    const bool is_bfloat16 = call.dtype == DType::kBFloat16;
    return launch_split<Decoding, false>(
        is_bfloat16 ? decode<Decoding, BFloat16> : decode<Decoding, Float16>,
        shared_bytes<Decoding::Shared>(), call, stream);
  }
  const cudaError_t status = with_type(call.dtype, [&](auto t) {
    return launch(scale_rows<decltype(t)>, dim3(call.chunks, call.rows), kRowThreads,
                  sizeof(BlockSums<3>), stream, call);
  });
  if (status) return status;
  if (call.rows <= FewRows::kRows) return launch_tiles<FewRows>(call, stream);
  if (call.rows <= SomeRows::kRows) return launch_tiles<SomeRows>(call, stream);
  return launch_tiles<ManyRows>(call, stream);
}

}  // namespace jax_rwkv::mm8

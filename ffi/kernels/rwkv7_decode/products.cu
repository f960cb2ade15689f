// Several products of a few rows in one launch, each with its activation.
//
// Work: a block per strip of 128 columns and, for partial sums, stretch of the inputs.
// Cost: bound by the weights' bytes. A block takes under half of the shared memory, so that the
//       next product's can fill its ring beside it.
#include "kernels/rwkv7_decode/strip.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

constexpr int kWarps = kThreads / 32, kOwned = kStripColumns / 32;
using Floats = Packed<float, kOwned>;

// Asks L2 for the rows of the sparse product's matrix that this strip's results will meet.
__device__ inline void prefetch_needed(const ProductsCall& call, const Task& task,
                                       const float* values) {
  constexpr int kCacheLine = 128;
  const int pitch = call.sparse.outputs;
  const int count = min(kStripColumns, call.sparse.inputs - task.first_column);
  const char* lines = static_cast<const char*>(call.sparse.values) + task.first_column * pitch;
  for (int i = warp_index(); i < count; i += kWarps) {
    if (values[i] <= 0.0f) continue;
    for (int byte = kCacheLine * lane_index(); byte < pitch; byte += kCacheLine * 32) {
      ptx::prefetch_to_l2(lines + i * pitch + byte);
    }
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, kRows > 16 ? 2 : 3)
    products_kernel(const __grid_constant__ ProductsCall call) {
  const Task task = task_of(call);
  const Product& product = call.products[task.product];
  const Matrix& matrix = product.matrix;
  const int own_column = task.first_column + kOwned * lane_index();
  const int column = min(own_column, matrix.outputs - kOwned);

  // The terms are linear, so one stretch adds them all.
  const auto terms_for = [&](int row) {
    return TermParts::of(product.input, row, task.split == 0 && row < call.rows);
  };
  Floats rx{}, mx{};
  Factors<kOwned> factors{};
  TermParts parts{};
  if (matrix.mx) {
    rx = Floats::load(matrix.rx + column), mx = Floats::load(matrix.mx + column);
    factors = factors.of(product.output, column);
    const bool is_beside_longer_strips =
        call.count > 1 && call.products[call.count - 1].splits == 1;
    Strip<BFloat16, uint8_t, kRows>(product, call.rows, task)
        .multiply(is_beside_longer_strips, [&] { parts = terms_for(warp_index()); });
  } else {
    Strip<T, T, kRows>(product, call.rows, task).multiply(false, [] {});
  }

  auto* sums = static_cast<StripSums<kRows>*>(ptx::dynamic_shared_memory());
  for (int row = warp_index(); row < call.rows; row += kWarps) {
    const Floats early = Floats::load(&sums[0][row][kOwned * lane_index()]);
    const Floats late = Floats::load(&sums[1][row][kOwned * lane_index()]);
    Floats y = Floats::of([&](int i) { return early[i] + late[i]; });
    if (matrix.mx) {
      if (row >= kWarps) parts = terms_for(row);
      const RowTerms terms = parts.total();
      y = Floats::of([&](int i) { return mm8::output_of(y[i], terms, rx[i], mx[i]); });
    }
    if (product.partial_sums) {
      const int index = (task.split * call.rows + row) * matrix.outputs + column;
      if (column == own_column) y.store(static_cast<float*>(product.partial_sums) + index);
    } else {
      put<T>(product.output, factors, row, task.strip, own_column, matrix.outputs,
             [&](int i) { return activate(product.activation, y[i]); });
      y.store(&sums[0][row][kOwned * lane_index()]);
    }
  }
  if (kRows > 8 || !call.sparse.values) return;
  __syncthreads();
  for (int row = 0; row < call.rows; ++row) prefetch_needed(call, task, sums[0][row]);
}

}  // namespace

cudaError_t products(const ProductsCall& call, cudaStream_t stream) {
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    const auto kernel = call.rows <= 8    ? products_kernel<T, 8>
                        : call.rows <= 16 ? products_kernel<T, 16>
                        : call.rows <= 32 ? products_kernel<T, 32>
                                          : products_kernel<T, kMaxPortableRows>;
    return launch_in_chain(kernel, blocks_of(call), kThreads, kRingBytes, stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

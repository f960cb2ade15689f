// Several products of a few rows with thin matrices, in one launch.
//
// Work: a block per strip of columns, matrix and row. Its threads share out the inputs, and add up
//       their sums in a fixed order. Tall matrices get narrow strips, so that there are enough.
// Cost: bound by latency. Each thread has all its loads in flight at once.
#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

constexpr int kWidth = 8, kThreads = 256, kWarps = kThreads / 32, kBatch = 16, kWidestStrip = 8;
using Values = Channels<kWidth>;
using WarpSums = float[kWarps][kWidestStrip * kWidth];

__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  return activation == Activation::kTanh ? tanhf(x) : sigmoid(x);
}

// `lanes` threads lie side by side in a strip.
template <class T>
__global__ void __launch_bounds__(kThreads) products_kernel(const ProductsCall call, int lanes) {
  Product product = call.products[0];
#pragma unroll
  for (int i = 1; i < kMaxProducts; ++i) {
    if (i == static_cast<int>(blockIdx.x % call.count)) product = call.products[i];
  }
  const int row = blockIdx.x / call.count, first_column = blockIdx.y * lanes * kWidth;
  const int column =
      min(first_column + static_cast<int>(threadIdx.x) % lanes * kWidth, product.outputs - kWidth);
  const int step = kThreads / lanes;
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();
  if (first_column >= product.outputs) return;

  const T* x = static_cast<const T*>(product.x) + int64_t{row} * product.inputs;
  const T* matrix = static_cast<const T*>(product.matrix) + column;
  Values sums = 0.0f;
#pragma unroll 1
  for (int first = threadIdx.x / lanes; first < product.inputs; first += kBatch * step) {
    Packed<T, kWidth> weights[kBatch] = {};
    T factors[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int64_t input = first + i * step; input < product.inputs) {
        weights[i] = Packed<T, kWidth>::load(matrix + input * product.outputs);
        factors[i] = x[input];
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums += to_float(factors[i]) * Values(weights[i]);
  }

  WarpSums& by_warp = *static_cast<WarpSums*>(ptx::dynamic_shared_memory());
  for (int bit = 16; bit >= lanes; bit /= 2) {
    sums += Values::of([&](int i) { return __shfl_xor_sync(kWholeWarp, sums.at[i], bit); });
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (lane_index() < lanes) by_warp[warp_index()][lane_index() * kWidth + i] = sums.at[i];
  }
  __syncthreads();
  const int own = threadIdx.x;
  if (own >= min(lanes * kWidth, product.outputs - first_column)) return;
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp][own];
  static_cast<T*>(product.y)[int64_t{row} * product.outputs + first_column + own] =
      from_float<T>(activate(product.activation, sum));
}

}  // namespace

cudaError_t products(const ProductsCall& call, cudaStream_t stream) {
  int inputs = 0, outputs = 0;
  for (const Product& product : call.products) {
    inputs = std::max(inputs, product.inputs), outputs = std::max(outputs, product.outputs);
  }
  const int lanes = inputs > outputs ? 1 : kWidestStrip;
  const dim3 grid(call.rows * call.count, ceil_div(outputs, lanes * kWidth));
  return with_type(call.dtype, [&](auto t) {
    return launch<true>(products_kernel<decltype(t)>, grid, kThreads, sizeof(WarpSums), stream,
                        call, lanes);
  });
}

}  // namespace jax_rwkv::rwkv7_block

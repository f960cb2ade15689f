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

__host__ __device__ inline int strips_of(const Matrix& matrix) {
  return ceil_div(matrix.outputs, kStripColumns);
}

__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSquaredRelu) return x <= 0.0f ? 0.0f : x * x;
  return activation == Activation::kTanh ? tanhf(x) : sigmoid(x);
}

// An 8-bit product's outputs from its sums. The terms are linear, so one stretch adds them all.
__device__ inline Floats dequantized(const Product& product, int row, int column, bool adds_terms,
                                     const Floats& sums) {
  const Floats rx = Floats::load(product.matrix.rx + column);
  const Floats mx = Floats::load(product.matrix.mx + column);
  const RowTerms terms = adds_terms ? terms_of(product.input, row) : RowTerms{};
  return Floats::of([&](int i) { return mm8::output_of(sums[i], terms, rx[i], mx[i]); });
}

// A warp writes a row's strip as the next product's input.
template <class T>
__device__ inline void hand_on(const Product& product, int row, int strip, const Floats& sums) {
  const Input& output = product.output;
  const int outputs = product.matrix.outputs,
            column = strip * kStripColumns + kOwned * lane_index();
  RowTerms terms{};
  if (column < outputs) {
    put<T, kOwned>(output, int64_t{row} * outputs, column, terms,
                   [&](int i) { return activate(product.activation, sums[i]); });
  }
  if (output.ry) {
    terms = warp_sum(terms);
    if (lane_index() == 0) output.terms[row * kMaxParts + strip] = terms;
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, kRows > 16 ? 2 : 3)
    products_kernel(const __grid_constant__ ProductsCall call) {
  int index = 0, strip = blockIdx.x;
  while (index + 1 < call.count && strip >= strips_of(call.products[index].matrix)) {
    strip -= strips_of(call.products[index++].matrix);
  }
  const Product& product = call.products[index];
  const Matrix& matrix = product.matrix;
  const int split = strip / strips_of(matrix);
  strip %= strips_of(matrix);
  const int stretch = ceil_div(matrix.inputs, call.splits * kTileInputs) * kTileInputs;
  const int begin = min(split * stretch, matrix.inputs), end = min(begin + stretch, matrix.inputs);
  const int first_column = strip * kStripColumns, own_column = kOwned * lane_index();
  const int column = min(first_column + own_column, matrix.outputs - kOwned);

  if (matrix.mx) {
    if (warp_index() == 0) {
      ptx::prefetch_to_l2(matrix.mx + column);
      ptx::prefetch_to_l2(matrix.rx + column);
      prefetch_factors(product.output, column);
    }
    Strip<BFloat16, uint8_t, kRows>(product, call.rows, first_column, begin, end)
        .multiply(call.count > 1);
  } else {
    Strip<T, T, kRows>(product, call.rows, first_column, begin, end).multiply(false);
  }

  const auto& sums = *static_cast<StripSums<kRows>*>(ptx::dynamic_shared_memory());
  for (int row = warp_index(); row < call.rows; row += kWarps) {
    const Floats early = Floats::load(&sums[0][row][own_column]);
    const Floats late = Floats::load(&sums[1][row][own_column]);
    Floats y = Floats::of([&](int i) { return early[i] + late[i]; });
    if (matrix.mx) y = dequantized(product, row, column, split == 0, y);
    if (!call.partial_sums) {
      hand_on<T>(product, row, strip, y);
    } else if (first_column + own_column < matrix.outputs) {
      y.store(call.partial_sums + (int64_t{split} * call.rows + row) * matrix.outputs + column);
    }
  }
}

}  // namespace

cudaError_t choose_splits(const Matrix& matrix, int& splits) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const int most = std::min(kMaxSplits, ceil_div(matrix.inputs, kTileInputs));
  splits = std::clamp(device.multiprocessors / strips_of(matrix), 1, most);
  return cudaSuccess;
}

cudaError_t products(const ProductsCall& call, cudaStream_t stream) {
  int blocks = 0;
  for (int i = 0; i < call.count; ++i) blocks += call.splits * strips_of(call.products[i].matrix);
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    const auto kernel = call.rows <= 8    ? products_kernel<T, 8>
                        : call.rows <= 16 ? products_kernel<T, 16>
                        : call.rows <= 32 ? products_kernel<T, 32>
                                          : products_kernel<T, kMaxRows>;
    return launch_in_chain(kernel, blocks, kThreads, kRingBytes, stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

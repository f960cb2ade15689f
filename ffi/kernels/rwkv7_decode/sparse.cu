// A product that reads only the rows of its matrix whose input is not zero.
//
// Work: a block per row, strip of 256 columns and stretch of the inputs. Each warp lists the
//       inputs that it needs of its part of the stretch, and sums them in order.
// Cost: bound by the bytes that it needs. Rows share nothing but the cache, so one's bits do not
//       depend on another's zeros.
#include "kernels/rwkv7_decode/input.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kOwned = 8, kColumns = 32 * kOwned;
constexpr int kWarpInputs = 32 * kOwned;  // The most; a lane lists kOwned of them.
static_assert(kMaxSplits * kWarps * kWarpInputs >= kMaxHidden && kColumns == kThreads);

struct alignas(8) Entry {
  int input;
  float x;
};

union WarpShared {
  Entry list[kWarpInputs];
  alignas(16) float sums[kColumns];
};

// As mm8's tensor-core kernels see them.
struct alignas(8) Bytes {
  __device__ static Bytes load(const uint8_t* from) {
    return *reinterpret_cast<const Bytes*>(from);
  }
  __device__ float operator[](int i) const {
    constexpr uint32_t kBitsOfBase = 0x48000000;  // 2^17, whose last bit is worth 1 / kWeightUnit.
    constexpr float kCentred = 0x1p17f + mm8::kCentre / mm8::kWeightUnit;
    return __uint_as_float(__byte_perm(words[i / 4], kBitsOfBase, 0x7440 + i % 4)) - kCentred;
  }

  uint32_t words[2];
};

// Lists the warp's inputs that are not zero, and returns their number.
template <class T>
__device__ inline int list_needed(const void* row, int begin, int end, Entry* list) {
  const int first = begin + kOwned * lane_index();
  const auto x = first < end ? load<T, kOwned>(row, first) : Packed<T, kOwned>{};
  int own = 0;
#pragma unroll
  for (int i = 0; i < kOwned; ++i) own += x[i] != 0.0f;
  int up_to = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_sync(kWholeWarp, up_to, (lane_index() - distance) & 31);
    if (lane_index() >= distance) up_to += earlier;
  }
  int place = up_to - own;
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    if (x[i] != 0.0f) list[place++] = {first + i, x[i]};
  }
  __syncwarp();
  return __shfl_sync(kWholeWarp, up_to, 31);
}

// Weight is T, or uint8_t beside bfloat16.
template <class T, class Weight>
__global__ void __launch_bounds__(kThreads, 2) sparse_kernel(const SparseCall call) {
  constexpr int kBatch = 32 / sizeof(Weight);
  using Weights = std::conditional_t<sizeof(Weight) == 1, Bytes, Packed<T, kOwned>>;
  auto* shared = static_cast<WarpShared*>(ptx::dynamic_shared_memory());
  WarpShared& own = shared[warp_index()];
  const Matrix& matrix = call.matrix;
  const int row = blockIdx.x % call.rows, split = blockIdx.x / call.rows % kMaxSplits;
  const int first_column = blockIdx.x / call.rows / kMaxSplits * kColumns;
  const int share = ceil_div(matrix.inputs, kMaxSplits * kWarps * kOwned) * kOwned;
  const int begin = (split * kWarps + warp_index()) * share;
  const Weight* weights = static_cast<const Weight*>(matrix.values) +
                          min(first_column + kOwned * lane_index(), matrix.outputs - kOwned);
  const int column = min(first_column + static_cast<int>(threadIdx.x), matrix.outputs - 1);
  const float rx = matrix.rx ? matrix.rx[column] : 0.0f, mx = matrix.mx ? matrix.mx[column] : 0.0f;
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();

  const auto parts = TermParts::of(call.input, row, sizeof(Weight) == 1 && split == 0);
  const int count = list_needed<T>(static_cast<const T*>(call.input.x) + row * matrix.inputs, begin,
                                   min(begin + share, matrix.inputs), own.list);
  float sums[kOwned] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Weights batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int input = own.list[min(first + i, count - 1)].input;
      batch[i] = Weights::load(weights + input * matrix.outputs);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float x = first + i < count ? own.list[first + i].x : 0.0f;
#pragma unroll
      for (int c = 0; c < kOwned; ++c) sums[c] = fmaf(x, batch[i][c], sums[c]);
    }
  }
  __syncwarp();
  Packed<float, kOwned>::of([&](int c) { return sums[c]; }).store(own.sums + kOwned * lane_index());
  __syncthreads();

  const RowTerms terms = parts.total();
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += shared[warp].sums[threadIdx.x];
  if (first_column + static_cast<int>(threadIdx.x) >= matrix.outputs) return;
  call.partial_sums[(split * call.rows + row) * matrix.outputs + column] =
      matrix.mx ? mm8::output_of(sum, terms, rx, mx) : sum;
}

}  // namespace

cudaError_t sparse_product(const SparseCall& call, cudaStream_t stream) {
  const int blocks = call.rows * kMaxSplits * ceil_div(call.matrix.outputs, kColumns);
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    return launch_in_chain(call.matrix.mx ? sparse_kernel<BFloat16, uint8_t> : sparse_kernel<T, T>,
                           blocks, kThreads, kWarps * sizeof(WarpShared), stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

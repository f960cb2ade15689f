// y = s x, with s = 1 / sqrt(mean(x^2) + eps), and dx = s dy - s^3 mean(x dy) x.
//
// Work: a block per row, in two passes: the sums, then the result.
// Cost: bound by memory. The row waits in registers; what does not fit there is read again.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/mhc/launch.h"

namespace jax_rwkv::mhc {
namespace {

constexpr int kThreads = 512, kHeldPieces = 4;

template <class T, int kWidth, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2) norm_kernel(const NormCall call) {
  using Piece = Packed<T, kWidth>;
  struct Operands {
    Piece x, dy;
  };
  const unsigned pieces = call.channels / kWidth;
  const int64_t origin = int64_t{blockIdx.x} * pieces;
  const auto load = [&](unsigned i) {
    return Operands{static_cast<const Piece*>(call.x)[origin + i],
                    kBackward ? static_cast<const Piece*>(call.cotangent)[origin + i] : Piece{}};
  };
  Operands held[kHeldPieces] = {};
#pragma unroll
  for (int k = 0; k < kHeldPieces; ++k) {
    const unsigned i = threadIdx.x + k * blockDim.x;
    if (i < pieces) held[k] = load(i);
  }
  const auto for_own_pieces = [&](auto visit) {
    unsigned i = threadIdx.x;
#pragma unroll
    for (int k = 0; k < kHeldPieces; ++k, i += blockDim.x) {
      if (i < pieces) visit(i, held[k]);
    }
#pragma unroll 1
    for (; i < pieces; i += blockDim.x) visit(i, load(i));
  };

  float own[1 + kBackward] = {};
  for_own_pieces([&](unsigned, const Operands& at) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      own[0] += at.x[e] * at.x[e];
      if constexpr (kBackward) own[1] += at.x[e] * at.dy[e];
    }
  });
  auto& sums = *static_cast<BlockSums<1 + kBackward>*>(ptx::dynamic_shared_memory());
  sums.add(own);

  const float scale = 1.0f / sqrtf(sums.total(0) / call.channels + call.eps);
  const float along = kBackward ? sums.total(kBackward) / call.channels * scale * scale : 0.0f;
  for_own_pieces([&](unsigned i, const Operands& at) {
    static_cast<Piece*>(call.result)[origin + i] = Piece::of(
        [&](int e) { return scale * (kBackward ? at.dy[e] - along * at.x[e] : at.x[e]); });
  });
}

template <class T, int kWidth>
cudaError_t launch_for(const NormCall& call, cudaStream_t stream) {
  return launch(call.cotangent ? norm_kernel<T, kWidth, true> : norm_kernel<T, kWidth, false>,
                dim3(call.rows),
                threads_for(ceil_div(call.channels / kWidth, kHeldPieces), kThreads),
                sizeof(BlockSums<2>), stream, call);
}

}  // namespace

cudaError_t rmsnorm(const NormCall& call, cudaStream_t stream) {
  return with_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    return call.channels % kWidest<T> ? launch_for<T, 1>(call, stream)
                                      : launch_for<T, kWidest<T>>(call, stream);
  });
}

}  // namespace jax_rwkv::mhc

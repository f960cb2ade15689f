// Rotary embedding.
//
// Work: a block per token. It works out the token's angles once, for all heads; then a thread
//       turns two pieces of a head at a time, which between them hold whole pairs.
// Cost: bound by memory. x is read once and y written once.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/rope/launch.h"

namespace jax_rwkv::rope {
namespace {

constexpr int kThreads = 256;

// Whole turns come off in float64, so the error does not grow with the position.
__device__ inline float half_turns(const RotationCall& call, int position, int pair) {
  double angle = position * call.first_frequency;
  for (double power = call.frequency_ratio; pair; pair /= 2, power *= power) {
    if (pair % 2) angle *= power;
  }
  return static_cast<float>(angle - 2.0 * rint(0.5 * angle));
}

template <class T, int kWidth, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const RotationCall call) {
  using Piece = Packed<T, kWidth>;
  const int pairs = call.rotary_dim / 2;
  float* cosines = static_cast<float*>(ptx::dynamic_shared_memory());
  float* sines = cosines + pairs;
  const int position = call.positions[int64_t{blockIdx.x} * call.heads];
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    sincospif(half_turns(call, position, pair), sines + pair, cosines + pair);
  }

  const int turning = pairs / kWidth, head_pieces = call.head_size / kWidth;
  const int64_t origin = int64_t{blockIdx.x} * call.heads * head_pieces;
  const Piece* x = static_cast<const Piece*>(call.x) + origin;
  Piece* y = static_cast<Piece*>(call.y) + origin;
  const int passing = head_pieces - 2 * turning;
  for (int i = threadIdx.x; i < call.heads * passing; i += blockDim.x) {
    const int index = i / passing * head_pieces + 2 * turning + i % passing;
    y[index] = x[index];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < call.heads * turning; i += blockDim.x) {
    const int group = i % turning;
    const int first = i / turning * head_pieces + (kInterleaved ? 2 * group : group);
    const int second = first + (kInterleaved ? 1 : turning);
    const Piece pieces[2] = {x[first], x[second]};
    const auto cosine = Packed<float, kWidth>::load(cosines + group * kWidth);
    const auto sine = Packed<float, kWidth>::load(sines + group * kWidth);
    // Elements count on through both pieces.
    const auto element = [&](int e) { return pieces[e / kWidth][e % kWidth]; };
    const auto turned = [&](int e) {
      const int pair = kInterleaved ? e / 2 : e % kWidth;
      const bool leads = kInterleaved ? e % 2 == 0 : e < kWidth;
      const float partner = element(e ^ (kInterleaved ? 1 : kWidth));
      return element(e) * cosine[pair] + (leads ? -partner : partner) * sine[pair];
    };
    y[first] = Piece::of(turned);
    y[second] = Piece::of([&](int e) { return turned(kWidth + e); });
  }
}

template <class T, int kWidth>
cudaError_t launch_for(const RotationCall& call, cudaStream_t stream) {
  const int items = ceil_div(call.heads * call.head_size, 2 * kWidth);
  return launch(call.interleaved ? rotate_kernel<T, kWidth, true> : rotate_kernel<T, kWidth, false>,
                dim3(call.tokens), threads_for(items, kThreads), call.rotary_dim * sizeof(float),
                stream, call);
}

}  // namespace

cudaError_t rotate(const RotationCall& call, cudaStream_t stream) {
  return with_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    constexpr int kWide = kWidest<T>;
    const bool aligned = call.head_size % kWide == 0 && call.rotary_dim % (2 * kWide) == 0;
    return aligned ? launch_for<T, kWide>(call, stream) : launch_for<T, 1>(call, stream);
  });
}

}  // namespace jax_rwkv::rope

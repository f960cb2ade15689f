// The residual sum, the layer norm, the token shift and the mixes of one token.
//
// Work: a block per row, a thread per 8 channels. Of a few rows, up to four blocks each take
//       the norm, and the mixes of a quarter of the channels.
// Cost: bound by latency.
#include "kernels/common/slots.cuh"
#include "kernels/rwkv7_decode/input.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

constexpr int kOwned = kMixPartChannels / 32, kMostThreads = kMaxWidth / kOwned, kFewRows = 4;
constexpr int kWarpsAtOnce = 4;  // A multiprocessor's schedulers.
using Floats = Packed<float, kOwned>;

struct Spread {
  float sum, squares;  // The latter about the mean.
};

// Of the row. Each warp's squares are about its own mean, so that one barrier will do.
__device__ inline Spread spread_of(const Floats& x, bool exists, int width) {
  Spread* const warps = static_cast<Spread*>(ptx::dynamic_shared_memory());
  const auto count = [&](int warp) -> float {
    return min(kMixPartChannels, width - warp * kMixPartChannels);
  };
  const auto over_warp = [&](auto term) {
    float own = 0.0f;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) own += term(x[i]);
    return warp_sum(exists ? own : 0.0f);
  };
  const float sum = over_warp([](float x) { return x; }),
              mean = sum * ptx::reciprocal(count(warp_index()));
  const float squares = over_warp([&](float x) { return (x - mean) * (x - mean); });
  if (lane_index() == 0) warps[warp_index()] = {sum, squares};
  __syncthreads();
  const float size = count(lane_index());
  const Spread part = size > 0 ? warps[lane_index()] : Spread{};
  const float total = warp_sum(part.sum);
  const float gap = part.sum * ptx::reciprocal(size) - total * ptx::reciprocal(width);
  return {total, warp_sum(size > 0 ? part.squares + size * gap * gap : 0.0f)};
}

// A few rows get multiprocessors to themselves. More must leave registers for the products.
template <class T, class Sum, bool kFew>
__global__ void __launch_bounds__(kMostThreads, kFew ? 1 : 2) mix_kernel(const MixCall call) {
  const int row = blockIdx.x % call.rows, width = call.width;
  const bool owns = gridDim.x == call.rows || warp_index() / kWarpsAtOnce == blockIdx.x / call.rows;
  const bool exists = static_cast<int>(threadIdx.x) * kOwned < width;
  const int channel = exists ? threadIdx.x * kOwned : 0;
  const int start = row * width;
  const int64_t slot = slot_of(call.slots, row);
  constexpr int kQuantized = kIsFloat32<Sum> ? kMaxQuantizedMixes : 0;
  ptx::release_next_kernel();

  Floats previous{};
  Packed<T, kOwned> scale, bias, shares[kMaxMixes];
  if (call.count && owns) {
    if (exists && slot != kIdle && !is_reset(call.slots, row)) {
      previous = Floats::load(call.carried + slot * width + channel);
    }
    scale = load<T, kOwned>(call.scale, channel), bias = load<T, kOwned>(call.bias, channel);
  }
#pragma unroll
  for (int i = 0; i < kMaxMixes; ++i) {
    if (i >= call.count || !owns) break;
    if (kFew) shares[i] = load<T, kOwned>(call.shares[i], channel);
    if (!kFew) ptx::prefetch_to_l2(static_cast<const T*>(call.shares[i]) + channel);
    if (i < kQuantized && call.outputs[i].ry) {
      ptx::prefetch_to_l2(call.outputs[i].ry + channel);
      ptx::prefetch_to_l2(call.outputs[i].my + channel);
    }
  }
  ptx::wait_for_previous_kernel();

  Floats x{};
  if (exists && slot != kIdle) {
    x = Floats::load(call.x + start + channel);
    constexpr int kAtOnce = kFew ? kMaxSplits : kMaxSplits / 2;
#pragma unroll 1
    for (int first = 0; first < call.splits; first += kAtOnce) {
#pragma unroll
      for (int split = first; split < first + kAtOnce; ++split) {
        const int index = split * call.rows * width + start + channel;
        const auto part = split < call.splits ? load<Sum, kOwned>(call.partial_sums, index)
                                              : Packed<Sum, kOwned>{};
        x = Floats::of([&](int i) { return x[i] + part[i]; });
      }
    }
  }
  if (exists && owns) x.store(call.new_x + start + channel);
  if (!call.count) return;

  Factors<kOwned> factors[kMaxQuantizedMixes];
#pragma unroll
  for (int i = 0; i < kMaxQuantizedMixes * kFew; ++i) {
    if (owns) factors[i] = Factors<kOwned>::of(call.outputs[i], channel);
  }

  const Spread spread = spread_of(x, exists, width);
  if (!owns) return;
  const float per_channel = ptx::reciprocal(width), mean = spread.sum * per_channel;
  const float factor = rsqrtf(spread.squares * per_channel + call.epsilon);
  x = Floats::of(
      [&](int i) { return slot == kIdle ? 0.0f : (x[i] - mean) * factor * scale[i] + bias[i]; });
  if (exists && slot != kIdle) x.store(call.carried + slot * width + channel);

#pragma unroll
  for (int i = 0; i < kMaxMixes; ++i) {
    if (!kFew && i < call.count) shares[i] = load<T, kOwned>(call.shares[i], channel);
  }
#pragma unroll
  for (int i = 0; i < kMaxMixes; ++i) {
    if (i >= call.count) break;
    Input output = call.outputs[i];
    if (i >= kQuantized) output.ry = nullptr;
    put<T>(output, kFew ? factors[i % kMaxQuantizedMixes] : Factors<kOwned>::of(output, channel),
           row, warp_index(), threadIdx.x * kOwned, width,
           [&](int c) { return x[c] + (previous[c] - x[c]) * shares[i][c]; });
  }
}

}  // namespace

cudaError_t mix(const MixCall& call, bool is_first, cudaStream_t stream) {
  const int threads = threads_for(call.width / kOwned, kMostThreads);
  const bool is_shared = call.rows <= kFewRows && call.count > 1;
  const int blocks_per_row = is_shared ? ceil_div(threads, 32 * kWarpsAtOnce) : 1;
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    const auto start =
        is_first ? launch_in_chain<false, 1, MixCall> : launch_in_chain<true, 1, MixCall>;
    return start(call.on_warpgroups      ? mix_kernel<T, T, false>
                 : call.rows <= kFewRows ? mix_kernel<T, float, true>
                                         : mix_kernel<T, float, false>,
                 call.rows * blocks_per_row, threads, threads / 32 * sizeof(Spread), stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

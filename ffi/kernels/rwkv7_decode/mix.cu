// The residual sum, the layer norm, the token shift and the mixes of one token.
//
// Work: a block per row, a thread per 8 channels.
// Cost: bound by latency.
#include "kernels/common/slots.cuh"
#include "kernels/rwkv7_decode/input.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

constexpr int kOwned = kMixPartChannels / 32, kMostThreads = kMaxWidth / kOwned, kFewRows = 4;
using Floats = Packed<float, kOwned>;

struct Shared {
  BlockSums<1> sum, squares;
};

// A few rows get multiprocessors to themselves. More must leave registers for the products.
template <class T, bool kFew>
__global__ void __launch_bounds__(kMostThreads, kFew ? 1 : 2) mix_kernel(const MixCall call) {
  Shared& shared = *static_cast<Shared*>(ptx::dynamic_shared_memory());
  const int row = blockIdx.x, width = call.width;
  const bool exists = static_cast<int>(threadIdx.x) * kOwned < width;
  const int channel = exists ? threadIdx.x * kOwned : 0;
  const int64_t start = int64_t{row} * width, slot = slot_of(call.slots, row);
  ptx::release_next_kernel();

  Floats previous{};
  Packed<T, kOwned> scale, bias, shares[kMaxMixes];
  if (call.count) {
    if (exists && slot != kIdle && !is_reset(call.slots, row)) {
      previous = Floats::load(call.carried + slot * width + channel);
    }
    scale = load<T, kOwned>(call.scale, channel), bias = load<T, kOwned>(call.bias, channel);
  }
#pragma unroll
  for (int i = 0; i < kMaxMixes; ++i) {
    if (i >= call.count) break;
    if (kFew) shares[i] = load<T, kOwned>(call.shares[i], channel);
    if (!kFew) ptx::prefetch_to_l2(static_cast<const T*>(call.shares[i]) + channel);
    prefetch_factors(call.outputs[i], channel);
  }
  ptx::wait_for_previous_kernel();

  Floats x{};
  if (exists && slot != kIdle) {
    x = Floats::load(call.x + start + channel);
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      const auto part = split < call.splits
                            ? Floats::load(call.partial_sums + int64_t{split} * call.rows * width +
                                           start + channel)
                            : Floats{};
      x = Floats::of([&](int i) { return x[i] + part[i]; });
    }
  }
  if (exists) x.store(call.new_x + start + channel);
  if (!call.count) return;

  const auto mean_of = [&](BlockSums<1>& sums, auto term) {
    float own[1] = {};
#pragma unroll
    for (int i = 0; i < kOwned; ++i) own[0] += exists ? term(i) : 0.0f;
    sums.add(own);
    return sums.total(0) / width;
  };
  const float mean = mean_of(shared.sum, [&](int i) { return x[i]; });
  x = Floats::of([&](int i) { return x[i] - mean; });
  const float factor =
      rsqrtf(mean_of(shared.squares, [&](int i) { return x[i] * x[i]; }) + call.epsilon);
  x = Floats::of([&](int i) { return slot == kIdle ? 0.0f : x[i] * factor * scale[i] + bias[i]; });
  if (exists && slot != kIdle) x.store(call.carried + slot * width + channel);

#pragma unroll
  for (int i = 0; i < kMaxMixes; ++i) {
    if (!kFew && i < call.count) shares[i] = load<T, kOwned>(call.shares[i], channel);
  }
#pragma unroll
  for (int i = 0; i < kMaxMixes; ++i) {
    if (i >= call.count) break;
    RowTerms terms{};
    if (exists) {
      put<T, kOwned>(call.outputs[i], start, channel, terms,
                     [&](int c) { return x[c] + (previous[c] - x[c]) * shares[i][c]; });
    }
    if (!call.outputs[i].ry) continue;
    terms = warp_sum(terms);
    if (lane_index() == 0) call.outputs[i].terms[row * kMaxParts + warp_index()] = terms;
  }
}

}  // namespace

cudaError_t mix(const MixCall& call, bool is_first, cudaStream_t stream) {
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    const auto start = is_first ? launch_in_chain<false, MixCall> : launch_in_chain<true, MixCall>;
    return start(call.rows <= kFewRows ? mix_kernel<T, true> : mix_kernel<T, false>, call.rows,
                 threads_for(call.width / kOwned, kMostThreads), sizeof(Shared), stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

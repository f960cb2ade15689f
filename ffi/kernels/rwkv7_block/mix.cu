// The residual sum, the layer norm, the token shift and the mixes that open each half of a block.
//
// Work: see walk.cuh; a block holds whole tokens. It first goes over the nearest real token beyond
//       its stretch: the one before in the forward pass, the one after in the backward pass.
// Cost: bound by memory. Barriers keep few loads in flight, so later tokens are fetched to L2.
#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

constexpr int kWidth = 8, kThreads = kMaxNormChannels / kWidth;
constexpr int kScale = 0, kBias = 1, kShares = 2;  // Places among the parameters.
using Values = Channels<kWidth>;

template <class T>
struct MixWalk : Walk<kWidth> {
  __device__ explicit MixWalk(const MixCall& call) : Walk(call.extent), call(call) {}

  __device__ bool is_real(int time) const { return !call.mask || call.mask[token(time)]; }
  __device__ bool resets(int time) const { return call.reset && call.reset[token(time)]; }

  // The nearest real token in that direction, or the first time outside the row.
  __device__ int neighbour(int time, int direction) const {
    do {
      time += direction;
    } while (time >= 0 && time < extent.time && !is_real(time));
    return time;
  }

  __device__ Values residual(int time) const {
    const Values x = load<float>(call.x, token(time));
    return call.update ? x + load<T>(call.update, token(time)) : x;
  }

  template <class Element>
  __device__ void prefetch(const void* array, int time) const {
    if (array && time >= 0 && time < extent.time) {
      ptx::prefetch_to_l2(address<Element>(array, token(time)));
    }
  }

  __device__ void prefetch_residual(int time) const {
    prefetch<float>(call.x, time), prefetch<T>(call.update, time);
  }

  // Two sets of sums take turns, so that one barrier each is enough.
  template <int kCount>
  __device__ void average(float (&own)[kCount]) {
    auto& sums = static_cast<BlockSums<kCount>*>(ptx::dynamic_shared_memory())[turn ^= 1];
#pragma unroll
    for (float& x : own) x = active ? x : 0.0f;
    sums.add(own);
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = sums.total(i) / extent.channels;
  }

  __device__ Moments moments_of(const Values& x) {
    float mean[] = {x.sum()};
    average(mean);
    float variance[] = {((x - mean[0]) * (x - mean[0])).sum()};
    average(variance);
    return {mean[0], rsqrtf(variance[0] + call.eps)};
  }

  const MixCall& call;
  int turn = 0;
};

__device__ inline Values standardise(const Values& x, Moments moments) {
  return (x - moments.mean) * moments.scale;
}

template <class T, int kMixes>
__global__ void __launch_bounds__(kThreads)
    mix_forward_kernel(const MixCall call, const MixResults out, Moments* saved) {
  MixWalk<T> walk(call);
  walk.prefetch_residual(walk.begin), walk.prefetch_residual(walk.begin + 1);
  const bool is_last = walk.end == call.extent.time;
  Values previous = walk.template load<float>(call.carried, walk.row), parameters[kShares + kMixes];
  walk.load_parameters(call.parameters, parameters);
  const Values &scale = parameters[kScale], &bias = parameters[kBias];
  if (is_last || walk.neighbour(walk.begin - 1, 1) < walk.end) {
    if (const int before = walk.neighbour(walk.begin, -1); before >= 0) {
      const Values x = walk.residual(before);
      previous = standardise(x, walk.moments_of(x)) * scale + bias;
    }
  }
#pragma unroll 1
  for (int time = walk.begin; time < walk.end; ++time) {
    const int64_t at = walk.token(time);
    const Values x = walk.residual(time);
    if (time + 2 < walk.end) walk.prefetch_residual(time + 2);
    if (out.x) walk.template store<float>(out.x, at, x);
    Values current = 0.0f, change = 0.0f;
    Moments moments{};
    if (walk.is_real(time)) {
      moments = walk.moments_of(x);
      current = standardise(x, moments) * scale + bias;
      change = (walk.resets(time) ? Values(0.0f) : previous) - current;
      previous = current;
    }
    if (saved && threadIdx.x == 0) saved[at] = moments;
#pragma unroll
    for (int i = 0; i < kMixes; ++i) {
      walk.template store<T>(out.mixed[i], at, current + change * parameters[kShares + i]);
    }
  }
  if (is_last) walk.template store<float>(out.carried, walk.row, previous);
}

// The sums fill the registers, so parameters are read again, from cache, for each token.
template <class T, int kMixes>
__global__ void __launch_bounds__(kThreads)
    mix_backward_kernel(const MixCall call, const Moments* moments, const MixResults cotangents,
                        const MixGradients out) {
  MixWalk<T> walk(call);
  const int copy = walk.parameter_row();
  const auto parameter = [&](int index) -> Values {
    return walk.template load<float>(call.parameters[index], copy);
  };
  const auto standard_at = [&](int time) {
    return standardise(walk.residual(time), moments[walk.token(time)]);
  };
  const auto cotangent = [&](int mix, int time) -> Values {
    return walk.template load<T>(cotangents.mixed[mix], walk.token(time));
  };

  // The gradient that the next real token, or the next call, sends back through the shift.
  Values d_previous = 0.0f;
  if (walk.begin == 0 || walk.neighbour(walk.end, -1) >= walk.begin) {
    const int after = walk.neighbour(walk.end - 1, 1);
    if (after == call.extent.time) {
      d_previous = walk.template load<float>(cotangents.carried, walk.row);
    } else if (!walk.resets(after)) {
#pragma unroll
      for (int i = 0; i < kMixes; ++i) d_previous += cotangent(i, after) * parameter(kShares + i);
    }
  }

  Values sums[kShares + kMixes] = {};
#pragma unroll 1
  for (int time = walk.end - 1; time >= walk.begin; --time) {
    const int64_t at = walk.token(time);
    if (time > walk.begin) {
      walk.prefetch_residual(time - 2), walk.template prefetch<float>(cotangents.x, time - 1);
#pragma unroll
      for (int i = 0; i < kMixes; ++i) walk.template prefetch<T>(cotangents.mixed[i], time - 1);
    }
    Values dx = 0.0f;
    if (walk.is_real(time)) {
      const bool resets = walk.resets(time);
      const int before = walk.neighbour(time, -1);
      const Values standard = standard_at(time);
      Values change = -1.0f * (standard * parameter(kScale) + parameter(kBias));
      if (!resets) {
        change += before < 0 ? Values(walk.template load<float>(call.carried, walk.row))
                             : standard_at(before) * parameter(kScale) + parameter(kBias);
      }
      Values d_current = d_previous;
      d_previous = 0.0f;
#pragma unroll
      for (int i = 0; i < kMixes; ++i) {
        const Values d_mixed = cotangent(i, time);
        d_current += d_mixed, d_previous += d_mixed * parameter(kShares + i);
        sums[kShares + i] += d_mixed * change;
      }
      d_current = d_current - d_previous;
      if (resets) d_previous = 0.0f;
      sums[kScale] += d_current * standard, sums[kBias] += d_current;

      const Values d_standard = d_current * parameter(kScale);
      float means[] = {d_standard.sum(), (d_standard * standard).sum()};
      walk.average(means);
      dx = (d_standard - means[0] - standard * means[1]) * moments[at].scale;
    }
    if (call.update) {
      dx += walk.template load<float>(cotangents.x, at);
      walk.template store<T>(out.update, at, dx);
    }
    walk.template store<float>(out.x, at, dx);
  }
  if (walk.begin == 0) walk.template store<float>(out.carried, walk.row, d_previous);
  walk.store_sums(out.parameters, sums);
}

template <class... Arguments>
cudaError_t start(void (*kernel)(MixCall, Arguments...), cudaStream_t stream, const MixCall& call,
                  Arguments... arguments) {
  const Extent& extent = call.extent;
  return launch<true>(kernel, dim3(extent.rows * extent.stretches),
                      threads_for(extent.channels / kWidth, kThreads), sizeof(BlockSums<2>[2]),
                      stream, call, arguments...);
}

}  // namespace

cudaError_t mix_forward(const MixCall& call, const MixResults& results, Moments* moments,
                        cudaStream_t stream) {
  return with_type(call.extent.dtype, [&](auto t) {
    using T = decltype(t);
    return start(call.mixes == 1 ? mix_forward_kernel<T, 1> : mix_forward_kernel<T, kMaxMixes>,
                 stream, call, results, moments);
  });
}

cudaError_t mix_backward(const MixCall& call, const Moments* moments, const MixResults& cotangents,
                         const MixGradients& gradients, cudaStream_t stream) {
  return with_type(call.extent.dtype, [&](auto t) {
    using T = decltype(t);
    return start(call.mixes == 1 ? mix_backward_kernel<T, 1> : mix_backward_kernel<T, kMaxMixes>,
                 stream, call, moments, cotangents, gradients);
  });
}

}  // namespace jax_rwkv::rwkv7_block

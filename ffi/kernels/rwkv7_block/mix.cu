// The residual sum, the layer norm, the token shift and the mixes that open each half of a block.
//
// Work: see walk.cuh; a block holds whole tokens. It first goes over the nearest real token beyond
//       its stretch: the one before in the forward pass, the one after in the backward pass.
// Cost: bound by memory. Barriers keep few loads in flight, so the next token is fetched ahead:
//       to registers in the forward pass, and to L2 in the backward pass, whose sums fill those.
#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

constexpr int kScale = 0, kBias = 1, kShares = 2;  // Places among the parameters.

template <int kWidth>
struct MixWalk : Walk<kWidth> {
  using Walk<kWidth>::extent;
  using Walk<kWidth>::token;

  __device__ explicit MixWalk(const MixCall& call) : Walk<kWidth>(call.extent), call(call) {}

  // The wide kernels are slow to compile and rarely used, so one serves any number of mixes.
  __device__ bool has_mix(int i) const { return kWidth == 8 || i < call.mixes; }

  __device__ bool is_real(int time) const { return !call.mask || call.mask[token(time)]; }
  __device__ bool resets(int time) const { return call.reset && call.reset[token(time)]; }

  // The nearest real token in that direction, or the first time outside the row.
  __device__ int neighbour(int time, int direction) const {
    do {
      time += direction;
    } while (time >= 0 && time < extent.time && !is_real(time));
    return time;
  }

  // A thread asks for one run of the token's channels, whichever thread will read it.
  template <class T>
  __device__ void prefetch(const void* array, int time) const {
    const int first = threadIdx.x * kWidth;
    if (array && first < extent.channels) {
      ptx::prefetch_to_l2(static_cast<const T*>(array) + token(time) * extent.channels + first);
    }
  }

  // Two sets of sums take turns, so that one barrier each is enough.
  template <int kCount>
  __device__ void average(float (&own)[kCount]) {
    auto& sums = static_cast<BlockSums<kCount>*>(ptx::dynamic_shared_memory())[turn ^= 1];
    sums.add(own);
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = sums.total(i) * share_of_one;
  }

  // Brings x to mean 0 and variance 1, and returns the factor that it took.
  __device__ float standardise(Channels<kWidth>& x, float eps) {
    float mean[] = {x.sum()};
    average(mean);
    x = Channels<kWidth>::of([&](int i) { return this->has(i / kPiece) ? x.at[i] - mean[0] : 0; });
    float variance[] = {(x * x).sum()};
    average(variance);
    const float factor = rsqrtf(variance[0] + eps);
    x = x * factor;
    return factor;
  }

  const MixCall& call;
  const float share_of_one = 1.0f / extent.channels;
  int turn = 0;
};

template <class T, int kWidth>
struct Summands {
  __device__ Summands(const Walk<kWidth>& walk, const MixInputs& in, int time)
      : x(walk.template load<float>(in.x, walk.token(time))),
        update(walk.template load<T, true>(in.update, walk.token(time))) {}

  __device__ Channels<kWidth> sum() const { return Channels<kWidth>(x) + update; }

  Stored<float, kWidth> x;
  Stored<T, kWidth> update;
};

template <class T, int kMixes, int kWidth>
__global__ void __launch_bounds__(kMaxNormThreads)
    mix_forward_kernel(const MixCall call, const MixInputs in, const MixResults out,
                       float* factors) {
  using Values = Channels<kWidth>;
  MixWalk<kWidth> walk(call);
  Summands<T, kWidth> next(walk, in, walk.begin);
  const bool is_last = walk.end == call.extent.time;
  Values previous = walk.template load<float>(call.carried, walk.row), parameters[kShares + kMixes];
  walk.load_parameters(call.parameters, parameters);
  const Values &scale = parameters[kScale], &bias = parameters[kBias];
  if (is_last || walk.neighbour(walk.begin - 1, 1) < walk.end) {
    if (const int before = walk.neighbour(walk.begin, -1); before >= 0) {
      previous = Summands<T, kWidth>(walk, in, before).sum();
      walk.standardise(previous, in.eps);
      previous = previous * scale + bias;
    }
  }
#pragma unroll 1
  for (int time = walk.begin; time < walk.end; ++time) {
    const int64_t at = walk.token(time);
    const bool is_real = walk.is_real(time), resets = walk.resets(time);
    Values x = next.sum();
    if (time + 1 < walk.end) next = Summands<T, kWidth>(walk, in, time + 1);
    if (out.x) walk.template store<float>(out.x, at, x);
    Values current = 0.0f, change = 0.0f;
    float factor = 0.0f;
    if (is_real) {
      factor = walk.standardise(x, in.eps);
      current = x * scale + bias;
      change = (resets ? Values(0.0f) : previous) - current;
      previous = current;
    } else {
      x = 0.0f;
    }
    if (out.standard) walk.template store<T>(out.standard, at, x);
    if (factors && threadIdx.x == 0) factors[at] = factor;
#pragma unroll
    for (int i = 0; i < kMixes; ++i) {
      if (!walk.has_mix(i)) break;
      walk.template store<T>(out.mixed[i], at, current + change * parameters[kShares + i]);
    }
  }
  if (is_last) walk.template store<float>(out.carried, walk.row, previous);
}

// Parameters are read again, from cache, for each token.
template <class T, int kMixes, int kWidth>
__global__ void __launch_bounds__(kMaxNormThreads)
    mix_backward_kernel(const MixCall call, const MixRecord record, const MixResults cotangents,
                        const MixGradients out) {
  using Values = Channels<kWidth>;
  MixWalk<kWidth> walk(call);
  const int copy = walk.parameter_row();
  const auto parameter = [&](int index) -> Values {
    return walk.template load<float>(call.parameters[index], copy);
  };
  const auto load = [&](const void* array, int time) {
    return walk.template load<T, kWidth != 8>(array, walk.token(time));
  };
  const auto prefetch = [&](int time) {
    walk.template prefetch<T>(record.standard, time > 0 ? time - 1 : 0);
    walk.template prefetch<float>(cotangents.x, time);
    walk.template prefetch<T>(cotangents.standard, time);
#pragma unroll
    for (int i = 0; i < kMixes; ++i) walk.template prefetch<T>(cotangents.mixed[i], time);
  };
  prefetch(walk.end - 1);

  // The gradient that the next real token, or the next call, sends back through the shift.
  Values d_previous = 0.0f;
  if (walk.begin == 0 || walk.neighbour(walk.end, -1) >= walk.begin) {
    const int after = walk.neighbour(walk.end - 1, 1);
    if (after == call.extent.time) {
      d_previous = walk.template load<float>(cotangents.carried, walk.row);
    } else if (!walk.resets(after)) {
#pragma unroll
      for (int i = 0; i < kMixes; ++i) {
        d_previous += parameter(kShares + i) * load(cotangents.mixed[i], after);
      }
    }
  }

  Values sums[kShares + kMixes] = {};
#pragma unroll 1
  for (int time = walk.end - 1; time >= walk.begin; --time) {
    const int64_t at = walk.token(time);
    if (time > walk.begin) prefetch(time - 1);
    Values dx = walk.template load<float, true>(cotangents.x, at);
    if (walk.is_real(time)) {
      const int before = walk.neighbour(time, -1);
      Stored<T, kWidth> d_mixed[kMixes];
#pragma unroll
      for (int i = 0; i < kMixes; ++i) d_mixed[i] = load(cotangents.mixed[i], time);
      const auto d_own = walk.template load<T, true>(cotangents.standard, at);
      const auto earlier = load(record.standard, before < 0 ? time : before);
      const Values standard = load(record.standard, time);
      const float factor = record.factors[at];
      const bool resets = walk.resets(time);

      Values change = (Values(earlier) - standard) * parameter(kScale);
      if (resets || before < 0) {
        change = resets ? Values(0.0f) : walk.template load<float>(call.carried, walk.row);
        change = change - (standard * parameter(kScale) + parameter(kBias));
      }
      Values d_current = d_previous;
      d_previous = 0.0f;
#pragma unroll
      for (int i = 0; i < kMixes; ++i) {
        const Values d = d_mixed[i];
        d_current += d, d_previous += d * parameter(kShares + i);
        sums[kShares + i] += d * change;
      }
      d_current = d_current - d_previous;
      if (resets) d_previous = 0.0f;
      sums[kScale] += d_current * standard, sums[kBias] += d_current;

      const Values d_standard = d_current * parameter(kScale) + d_own;
      float means[] = {d_standard.sum(), (d_standard * standard).sum()};
      walk.average(means);
      dx += (d_standard - means[0] - standard * means[1]) * factor;
    }
    if (out.update) walk.template store<T>(out.update, at, dx);
    walk.template store<float>(out.x, at, dx);
  }
  if (walk.begin == 0) walk.template store<float>(out.carried, walk.row, d_previous);
  walk.store_sums(out.parameters, sums, kShares + call.mixes);
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Starts the kernel that `choose(T{}, mixes, width)` gives for this call.
template <class Choose, class... Arguments>
cudaError_t start(Choose choose, cudaStream_t stream, const MixCall& call, Arguments... arguments) {
  const Extent& extent = call.extent;
  const int width = norm_channels_per_thread(extent.channels);
  return with_type(extent.dtype, [&](auto t) {
    const auto kernel = width != 8        ? choose(t, Constant<kMaxMixes>{}, Constant<16>{})
                        : call.mixes == 1 ? choose(t, Constant<1>{}, Constant<8>{})
                        : call.mixes == 3 ? choose(t, Constant<3>{}, Constant<8>{})
                                          : choose(t, Constant<kMaxMixes>{}, Constant<8>{});
    return launch<true>(kernel, dim3(extent.rows * extent.stretches),
                        threads_for(ceil_div(extent.channels, width), kMaxNormThreads),
                        sizeof(BlockSums<2>[2]), stream, call, arguments...);
  });
}

}  // namespace

cudaError_t mix_forward(const MixCall& call, const MixInputs& inputs, const MixResults& results,
                        float* factors, cudaStream_t stream) {
  const auto choose = [](auto t, auto mixes, auto width) {
    return &mix_forward_kernel<decltype(t), decltype(mixes)::value, decltype(width)::value>;
  };
  return start(choose, stream, call, inputs, results, factors);
}

cudaError_t mix_backward(const MixCall& call, const MixRecord& record, const MixResults& cotangents,
                         const MixGradients& gradients, cudaStream_t stream) {
  const auto choose = [](auto t, auto mixes, auto width) {
    return &mix_backward_kernel<decltype(t), decltype(mixes)::value, decltype(width)::value>;
  };
  return start(choose, stream, call, record, cotangents, gradients);
}

}  // namespace jax_rwkv::rwkv7_block

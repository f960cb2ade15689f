// The layer norm, the token shift and the mixes that open each half of a block.
//
// Work: see walk.cuh; a block holds whole tokens. It first goes over the nearest real token beyond
//       its stretch: the one before in the forward pass, the one after in the backward pass.
// Cost: bound by memory. Barriers keep few loads in flight, so the next token is fetched ahead.
#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

constexpr int kScale = 0, kBias = 1, kShares = 2;  // Places among the parameters.

using Averages = BlockSums<2>[2];  // They take turns, so that one barrier each is enough.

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
    if (first < extent.channels && time < this->end) {
      ptx::prefetch_to_l2(static_cast<const T*>(array) + token(time) * extent.channels + first);
    }
  }

  __device__ float* spare_memory() const {
    return reinterpret_cast<float*>(static_cast<Averages*>(ptx::dynamic_shared_memory()) + 1);
  }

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
  __device__ Summands(const Walk<kWidth>& walk, const Stream& stream, int time)
      : coarse(walk.template load<BFloat16, true>(stream.coarse, walk.token(time))),
        rest(walk.template load<T, true>(stream.rest, walk.token(time))) {}

  __device__ Channels<kWidth> sum() const { return Channels<kWidth>(coarse) + rest; }

  Stored<BFloat16, kWidth> coarse;
  Stored<T, kWidth> rest;
};

// Stores x rounded, and then what the rounding left.
template <class First, class Second, int kWidth>
__device__ inline void store_split(const Walk<kWidth>& walk, void* first, void* second, int64_t at,
                                   const Channels<kWidth>& x) {
  walk.template store<First>(first, at, x);
  const Channels<kWidth> rounded = Packed<First, kWidth>::of([&](int i) { return x.at[i]; });
  walk.template store<Second>(second, at, x - rounded);
}

template <class T, int kMixes, int kWidth>
__global__ void __launch_bounds__(kMaxNormThreads)
    mix_forward_kernel(const MixCall call, const Stream in, float eps, const MixResults out,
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
      walk.standardise(previous, eps);
      previous = previous * scale + bias;
    }
  }
#pragma unroll 1
  for (int time = walk.begin; time < walk.end; ++time) {
    const int64_t at = walk.token(time);
    const bool is_real = walk.is_real(time), resets = walk.resets(time);
    Values x = next.sum();
    if (time + 1 < walk.end) next = Summands<T, kWidth>(walk, in, time + 1);
    walk.template prefetch<BFloat16>(in.coarse, time + 2);
    walk.template prefetch<T>(in.rest, time + 2);
    if (out.stream.rest) store_split<BFloat16, T>(walk, out.stream.coarse, out.stream.rest, at, x);
    Values current = 0.0f, change = 0.0f;
    float factor = 0.0f;
    if (is_real) {
      factor = walk.standardise(x, eps);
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

// What the backward pass reads for one token.
template <class T, int kMixes, int kWidth>
struct TokenCotangents {
  __device__ TokenCotangents(const MixWalk<kWidth>& walk, const MixRecord& record,
                             const MixResults& from, int time)
      : stream(walk, from.stream, time),
        standard(walk.template load<T, true>(from.standard, walk.token(time))),
        factor(record.factors[walk.token(time)]) {
#pragma unroll
    for (int i = 0; i < kMixes; ++i) {
      mixed[i] = walk.template load<T, kWidth != 8>(from.mixed[i], walk.token(time));
    }
    before = walk.is_real(time) ? walk.neighbour(time, -1) : -1;
    earlier = walk.template load<T>(record.standard, walk.token(max(before, 0)));
  }

  Summands<T, kWidth> stream;
  Stored<T, kWidth> standard, mixed[kMixes];
  float factor;
  int before;                 // The time of the real token before it.
  Stored<T, kWidth> earlier;  // That token, standardised.
};

// Registers are short. So parameters are read again, from cache, for each token, and the shares'
// gradients add up in shared memory or, if they are too wide for that, where they are to end.
template <class T, int kMixes, int kWidth>
__global__ void __launch_bounds__(kMaxNormThreads)
    mix_backward_kernel(const MixCall call, const MixRecord record, const MixResults cotangents,
                        const MixGradients out) {
  using Values = Channels<kWidth>;
  MixWalk<kWidth> walk(call);
  const int copy = walk.parameter_row(), channels = call.extent.channels;
  const auto parameter = [&](int index) -> Values {
    return walk.template load<float>(call.parameters[index], copy);
  };
  TokenCotangents<T, kMixes, kWidth> d(walk, record, cotangents, walk.end - 1);
  const int last = walk.neighbour(walk.end, -1);
  auto own = walk.template load<T>(record.standard, walk.token(max(last, 0)));

  float* const parts = out.parameters + int64_t{blockIdx.x} * (kShares + call.mixes) * channels;
  float* const d_shares = kWidth == 8 ? walk.spare_memory() : parts + kShares * channels;
  for (int i = 0; i < call.mixes; ++i) walk.template store<float>(d_shares, i, 0.0f);

  // The gradient that the next real token, or the next call, sends back through the shift.
  Values d_previous = 0.0f, d_scale = 0.0f, d_bias = 0.0f;
  if (walk.begin == 0 || last >= walk.begin) {
    const int after = walk.neighbour(walk.end - 1, 1);
    if (after == call.extent.time) {
      d_previous = walk.template load<float>(cotangents.carried, walk.row);
    } else if (!walk.resets(after)) {
#pragma unroll
      for (int i = 0; i < kMixes; ++i) {
        if (!walk.has_mix(i)) break;
        d_previous +=
            parameter(kShares + i) * walk.template load<T>(cotangents.mixed[i], walk.token(after));
      }
    }
  }

#pragma unroll 1
  for (int time = walk.end - 1; time >= walk.begin; --time) {
    const bool is_real = walk.is_real(time), resets = walk.resets(time);
    const Values standard = own;
    Values d_standard = 0.0f;
    if (is_real) {
      own = d.earlier;
      Values change = (Values(own) - standard) * parameter(kScale);
      if (resets || d.before < 0) {
        change = resets ? Values(0.0f) : walk.template load<float>(call.carried, walk.row);
        change = change - (standard * parameter(kScale) + parameter(kBias));
      }
      Values d_current = d_previous;
      d_previous = 0.0f;
#pragma unroll
      for (int i = 0; i < kMixes; ++i) {
        if (!walk.has_mix(i)) break;
        const Values d_mix = d.mixed[i], so_far = walk.template load<float>(d_shares, i);
        d_current += d_mix, d_previous += d_mix * parameter(kShares + i);
        walk.template store<float>(d_shares, i, so_far + d_mix * change);
      }
      d_current = d_current - d_previous;
      if (resets) d_previous = 0.0f;
      d_scale += d_current * standard, d_bias += d_current;
      d_standard = d_current * parameter(kScale) + d.standard;
    }
    Values dx = d.stream.sum();
    const float factor = d.factor;
    if (time > walk.begin) d = {walk, record, cotangents, time - 1};
    if (is_real) {
      float means[] = {d_standard.sum(), (d_standard * standard).sum()};
      dx += d_standard * factor;
      walk.average(means);
      dx = dx - (standard * means[1] + means[0]) * factor;
    }
    store_split<T, BFloat16>(walk, out.stream.rest, out.stream.coarse, walk.token(time), dx);
  }
  if (walk.begin == 0) walk.template store<float>(out.carried, walk.row, d_previous);
  walk.template store<float>(parts, kScale, d_scale);
  walk.template store<float>(parts, kBias, d_bias);
  for (int i = 0; kWidth == 8 && i < kMixes; ++i) {
    walk.template store<float>(parts, kShares + i, walk.template load<float>(d_shares, i));
  }
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Starts the kernel that `choose(T{}, mixes, width)` gives for this call, with shared memory for
// `spare_rows` of float32 channels unless it is a wide one.
template <class Choose, class... Arguments>
cudaError_t start(Choose choose, int spare_rows, cudaStream_t stream, const MixCall& call,
                  Arguments... arguments) {
  const Extent& extent = call.extent;
  const int width = norm_channels_per_thread(extent.channels);
  return with_type(extent.dtype, [&](auto t) {
    const auto kernel = width != 8        ? choose(t, Constant<kMaxMixes>{}, Constant<16>{})
                        : call.mixes == 1 ? choose(t, Constant<1>{}, Constant<8>{})
                        : call.mixes == 3 ? choose(t, Constant<3>{}, Constant<8>{})
                                          : choose(t, Constant<kMaxMixes>{}, Constant<8>{});
    return launch<true>(
        kernel, dim3(extent.rows * extent.stretches),
        threads_for(ceil_div(extent.channels, width), kMaxNormThreads),
        sizeof(Averages) + (width == 8 ? spare_rows * extent.channels * sizeof(float) : 0), stream,
        call, arguments...);
  });
}

}  // namespace

cudaError_t mix_forward(const MixCall& call, const Stream& given, float eps,
                        const MixResults& results, float* factors, cudaStream_t stream) {
  const auto choose = [](auto t, auto mixes, auto width) {
    return &mix_forward_kernel<decltype(t), decltype(mixes)::value, decltype(width)::value>;
  };
  return start(choose, 0, stream, call, given, eps, results, factors);
}

cudaError_t mix_backward(const MixCall& call, const MixRecord& record, const MixResults& cotangents,
                         const MixGradients& gradients, cudaStream_t stream) {
  const auto choose = [](auto t, auto mixes, auto width) {
    return &mix_backward_kernel<decltype(t), decltype(mixes)::value, decltype(width)::value>;
  };
  return start(choose, call.mixes, stream, call, record, cotangents, gradients);
}

}  // namespace jax_rwkv::rwkv7_block

// Work: a block takes a run of one array.
// Cost: bound by memory. The update moves 26 bytes an element, with 16-bit gradients.
#include <cstring>

#include "kernels/adamw/launch.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"

namespace jax_rwkv::adamw {
namespace {

constexpr int kThreads = 256;

struct Run {
  __device__ explicit Run(const Gradients& gradients) {
    const int block = blockIdx.x;
#pragma unroll
    for (int stride = kMaxArrays / 2; stride; stride /= 2) {
      const int next = array + stride;
      if (next < gradients.count && gradients.first_block[next] <= block) array = next;
    }
    start = int64_t{block - gradients.first_block[array]} * kRun;
    size = min(int64_t{kRun}, gradients.sizes[array] - start);
  }

  // Calls visit(position in the array, width), with kWidth elements at a time but for the last few.
  template <int kWidth, class Visit>
  __device__ void for_each(Visit visit) const {
    const int whole = size - size % kWidth;
#pragma unroll 4
    for (int i = threadIdx.x * kWidth; i < whole; i += kThreads * kWidth) {
      visit(start + i, std::integral_constant<int, kWidth>{});
    }
    if (const int i = whole + threadIdx.x; i < size) {
      visit(start + i, std::integral_constant<int, 1>{});
    }
  }

  int array = 0, size;
  int64_t start;
};

template <class Gradient>
__global__ void __launch_bounds__(kThreads)
    sum_squares_kernel(const __grid_constant__ Gradients gradients, float* sums) {
  auto& shared = *static_cast<BlockSums<1>*>(ptx::dynamic_shared_memory());
  const Run run(gradients);
  const auto* array = static_cast<const Gradient*>(gradients.arrays[run.array]);
  float own[1] = {};
  run.for_each<kWidest<Gradient>>([&](int64_t at, auto size) {
    constexpr int kWidth = decltype(size)::value;
    const auto x = Packed<Gradient, kWidth>::load(array + at);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) own[0] += x[e] * x[e];
  });
  shared.add(own);
  if (threadIdx.x == 0) sums[blockIdx.x] = shared.total(0);
}

// The ways to store float32 values. Each loads and stores kWidth of them.
struct Whole {
  using Value = float;

  template <int kWidth>
  __device__ Packed<float, kWidth> load(int64_t at) const {
    return Packed<float, kWidth>::load(static_cast<float*>(values) + at);
  }

  template <int kWidth>
  __device__ void store(int64_t at, const Packed<float, kWidth>& x) const {
    x.store(static_cast<float*>(values) + at);
  }

  void *values, *rests;
};

template <class T>
struct WithRemainders {
  using Value = T;

  template <int kWidth>
  __device__ Packed<float, kWidth> load(int64_t at) const {
    const auto rounded = Packed<T, kWidth>::load(static_cast<T*>(values) + at);
    const auto rest = Packed<float, kWidth>::load(static_cast<float*>(rests) + at);
    return Packed<float, kWidth>::of([&](int e) { return rounded[e] + rest[e]; });
  }

  template <int kWidth>
  __device__ void store(int64_t at, const Packed<float, kWidth>& x) const {
    const auto rounded = Packed<T, kWidth>::of([&](int e) { return x[e]; });
    rounded.store(static_cast<T*>(values) + at);
    Packed<float, kWidth>::of([&](int e) {
      return x[e] - rounded[e];
    }).store(static_cast<float*>(rests) + at);
  }

  void *values, *rests;
};

// As `split` and `join` in ops/adamw/reference.py.
struct WithLowBits {
  using Value = BFloat16;

  template <int kWidth>
  struct alignas(2 * kWidth) Halves {
    int16_t at[kWidth];
  };

  template <int kWidth>
  __device__ Packed<float, kWidth> load(int64_t at) const {
    const auto high = halves<kWidth>(values, at), low = halves<kWidth>(rests, at);
    return Packed<float, kWidth>::of(
        [&](int e) { return __uint_as_float((uint32_t(high.at[e]) << 16) + low.at[e]); });
  }

  template <int kWidth>
  __device__ void store(int64_t at, const Packed<float, kWidth>& x) const {
    constexpr uint32_t kNaN = 0x7fc00000;
    Halves<kWidth> high, low;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      uint32_t bits = kNaN;
      if (x[e] == x[e]) memcpy(&bits, &x.words[e], sizeof bits);
      high.at[e] = (bits + 0x8000) >> 16;
      low.at[e] = bits;
    }
    halves<kWidth>(values, at) = high;
    halves<kWidth>(rests, at) = low;
  }

  template <int kWidth>
  __device__ static Halves<kWidth>& halves(void* array, int64_t at) {
    return *reinterpret_cast<Halves<kWidth>*>(static_cast<int16_t*>(array) + at);
  }

  void *values, *rests;
};

template <class Gradient, class Storage>
__global__ void __launch_bounds__(kThreads) update_kernel(const __grid_constant__ UpdateCall call) {
  const Step step = *call.step;
  if (step.is_taken == 0.0f) return;
  const Settings& settings = call.settings;
  const Run run(call.gradients);
  const auto* gradients = static_cast<const Gradient*>(call.gradients.arrays[run.array]);
  float *firsts = call.firsts[run.array], *seconds = call.seconds[run.array];
  const Storage storage{call.values[run.array], call.rests[run.array]};
  const float rate = step.rate * settings.rate_multiplier;

  run.for_each<4>([&](int64_t at, auto size) {
    constexpr int kWidth = decltype(size)::value;
    const auto gradient = Packed<Gradient, kWidth>::load(gradients + at);
    auto first = Packed<float, kWidth>::load(firsts + at);
    auto second = Packed<float, kWidth>::load(seconds + at);
    auto value = storage.template load<kWidth>(at);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const float clipped = gradient[e] * step.gradient_scale;
      first.words[e] = settings.first_decay * first[e] + settings.first_gain * clipped;
      second.words[e] =
          settings.second_decay * second[e] + settings.second_gain * (clipped * clipped);
      const float direction = first[e] * step.first_correction /
                              (sqrtf(second[e] * step.second_correction) + settings.epsilon);
      value.words[e] -= rate * (direction + settings.weight_decay * value[e]);
    }
    first.store(firsts + at);
    second.store(seconds + at);
    storage.store(at, value);
  });
}

template <class Storage>
cudaError_t start(const UpdateCall& call, cudaStream_t stream) {
  const auto kernel = call.gradients.dtype == DType::kFloat32
                          ? update_kernel<float, Storage>
                          : update_kernel<typename Storage::Value, Storage>;
  return launch(kernel, call.gradients.blocks(), kThreads, 0, stream, call);
}

}  // namespace

cudaError_t sum_squares(const Gradients& gradients, float* sums, cudaStream_t stream) {
  return with_type(gradients.dtype, [&](auto gradient) {
    return launch(sum_squares_kernel<decltype(gradient)>, gradients.blocks(), kThreads,
                  shared_bytes<BlockSums<1>>(), stream, gradients, sums);
  });
}

cudaError_t update(const UpdateCall& call, cudaStream_t stream) {
  if (call.rest == Rest::kNone) return start<Whole>(call, stream);
  if (call.rest == Rest::kLowBits) return start<WithLowBits>(call, stream);
  return call.dtype == DType::kBFloat16 ? start<WithRemainders<BFloat16>>(call, stream)
                                        : start<WithRemainders<Float16>>(call, stream);
}

}  // namespace jax_rwkv::adamw

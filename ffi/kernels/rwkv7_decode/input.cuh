// Writing a product's input, and starting a kernel of the chain.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/mm8/terms.cuh"
#include "kernels/rwkv7_decode/launch.h"

namespace jax_rwkv::rwkv7_decode {

using mm8::RowTerms;

__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int bit = 16; bit; bit /= 2) x += __shfl_xor_sync(kWholeWarp, x, bit);
  return x;
}

__device__ inline RowTerms warp_sum(const RowTerms& x) {
  return {warp_sum(x.scaled), warp_sum(x.offset), warp_sum(x.sum)};
}

// A whole warp loads a row's terms, and later adds them up: nothing waits for them in between.
struct TermParts {
  __device__ static TermParts of(const Input& input, int row, bool wanted) {
    TermParts own{};
#pragma unroll
    for (int i = 0; i < kMaxParts / 32; ++i) {
      const int part = 32 * i + lane_index();
      if (wanted && part < input.parts) own.parts[i] = input.terms[row * kMaxParts + part];
    }
    return own;
  }

  __device__ RowTerms total() const { return warp_sum(parts[0] + parts[1] + parts[2] + parts[3]); }

  RowTerms parts[kMaxParts / 32];
};

template <class T, int kCount>
__device__ inline Packed<T, kCount> load(const void* array, int64_t index) {
  return Packed<T, kCount>::load(static_cast<const T*>(array) + index);
}

__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSquaredRelu) return x <= 0.0f ? 0.0f : x * x;
  const float scale = activation == Activation::kTanh ? 2.0f : 1.0f;
  return fmaf(scale, sigmoid(scale * x), 1.0f - scale);
}

// What an 8-bit matrix asks of kCount channels of its input. Kernels load them well before `put`.
template <int kCount>
struct Factors {
  __device__ static Factors of(const Input& input, int channel) {
    if (!input.ry) return {};
    return {load<float, kCount>(input.ry, channel), load<float, kCount>(input.my, channel)};
  }

  Packed<float, kCount> ry, my;
};

// A whole warp stores value(0), value(1)... as each lane's channels, and their part of the terms.
template <class T, int kCount, class Value>
__device__ inline void put(const Input& input, const Factors<kCount>& factors, int row, int part,
                           int channel, int width, Value value) {
  const auto x = Packed<T, kCount>::of(value);
  const int index = row * width + channel;
  if (!input.ry) {
    if (channel < width) x.store(static_cast<T*>(input.x) + index);
    return;
  }
  RowTerms terms{};
  if (channel < width) {
    const auto scaled = Packed<BFloat16, kCount>::of([&](int i) { return x[i] * factors.ry[i]; });
    scaled.store(static_cast<BFloat16*>(input.x) + index);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      mm8::add_input(terms, x[i], factors.ry[i], factors.my[i], scaled[i]);
    }
  }
  terms = warp_sum(terms);
  if (lane_index() == 0) input.terms[row * kMaxParts + part] = terms;
}

// Kernels share a multiprocessor only if they divide its memory in the same way.
template <bool kEarly = true, int kCluster = 1, class... Arguments>
cudaError_t launch_in_chain(void (*kernel)(Arguments...), int blocks, int threads, int shared_bytes,
                            cudaStream_t stream, Arguments... arguments) {
  constexpr int kAllShared = 100;  // Per cent.
  if (const cudaError_t status = cudaFuncSetAttribute(
          kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kAllShared)) {
    return status;
  }
  return launch<kEarly, kCluster>(kernel, dim3(blocks), threads, shared_bytes, stream,
                                  arguments...);
}

}  // namespace jax_rwkv::rwkv7_decode

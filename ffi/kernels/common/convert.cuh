// Conversions between float32 and the storage types, of single elements and of packed pairs.
#pragma once

#include <type_traits>

#include "kernels/common/dtypes.h"
#include "kernels/common/ptx.cuh"

namespace jax_rwkv {

struct alignas(16) Quad {
  float at[4];
};

// x + factor y.
__device__ inline Quad add_scaled(Quad x, float factor, const Quad& y) {
#pragma unroll
  for (int e = 0; e < 4; ++e) x.at[e] += factor * y.at[e];
  return x;
}

constexpr float kLog2E = 1.4426950408889634f;

__device__ inline float sigmoid(float x) { return ptx::reciprocal(1.0f + ptx::exp2(-kLog2E * x)); }

template <class T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
template <class T>
constexpr bool kIsFloat32 = std::is_same_v<T, float>;

template <class T>
__device__ inline uint32_t pack_pair(float low, float high) {
  return kIsBFloat16<T> ? ptx::pack_bfloat16(low, high) : ptx::pack_float16(low, high);
}

template <class T>
__device__ inline float low_of(uint32_t pair) {
  return kIsBFloat16<T> ? __uint_as_float(pair << 16) : ptx::widen_float16(pair & 0xffff);
}

template <class T>
__device__ inline float high_of(uint32_t pair) {
  return kIsBFloat16<T> ? __uint_as_float(pair & 0xffff0000) : ptx::widen_float16(pair >> 16);
}

template <class T>
__device__ inline float to_float(T x) {
  if constexpr (kIsFloat32<T>) {
    return x;
  } else {
    return low_of<T>(x.bits);
  }
}

template <class T>
__device__ inline T from_float(float x) {
  if constexpr (kIsFloat32<T>) {
    return x;
  } else {
    return {static_cast<uint16_t>(pack_pair<T>(x, 0.0f))};
  }
}

}  // namespace jax_rwkv

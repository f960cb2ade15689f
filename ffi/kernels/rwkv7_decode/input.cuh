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

// A whole warp adds up the parts.
__device__ inline RowTerms terms_of(const Input& input, int row) {
  RowTerms terms{};
#pragma unroll
  for (int first = 0; first < kMaxParts; first += 32) {
    const int part = first + lane_index();
    if (part < input.parts) terms = terms + input.terms[row * kMaxParts + part];
  }
  return warp_sum(terms);
}

template <class T, int kCount>
__device__ inline Packed<T, kCount> load(const void* array, int64_t index) {
  return Packed<T, kCount>::load(static_cast<const T*>(array) + index);
}

// Stores value(0), value(1)... as kCount channels of a row, and adds their share of its terms.
template <class T, int kCount, class Value>
__device__ inline void put(const Input& input, int64_t row_start, int channel, RowTerms& terms,
                           Value value) {
  const auto x = Packed<T, kCount>::of(value);
  if (!input.ry) return x.store(static_cast<T*>(input.x) + row_start + channel);
  const auto ry = load<float, kCount>(input.ry, channel);
  const auto my = load<float, kCount>(input.my, channel);
  const auto scaled = Packed<BFloat16, kCount>::of([&](int i) { return x[i] * ry[i]; });
  scaled.store(static_cast<BFloat16*>(input.x) + row_start + channel);
#pragma unroll
  for (int i = 0; i < kCount; ++i) mm8::add_input(terms, x[i], ry[i], my[i], scaled[i]);
}

__device__ inline void prefetch_factors(const Input& input, int channel) {
  if (!input.ry) return;
  ptx::prefetch_to_l2(input.ry + channel);
  ptx::prefetch_to_l2(input.my + channel);
}

// Kernels share a multiprocessor only if they divide its memory in the same way.
template <bool kEarly = true, class... Arguments>
cudaError_t launch_in_chain(void (*kernel)(Arguments...), int blocks, int threads, int shared_bytes,
                            cudaStream_t stream, Arguments... arguments) {
  constexpr int kAllShared = 100;  // Per cent.
  if (const cudaError_t status = cudaFuncSetAttribute(
          kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kAllShared)) {
    return status;
  }
  return launch<kEarly>(kernel, dim3(blocks), threads, shared_bytes, stream, arguments...);
}

template <class Visit>
cudaError_t with_16_bit_type(DType dtype, Visit visit) {
  return dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

}  // namespace jax_rwkv::rwkv7_decode

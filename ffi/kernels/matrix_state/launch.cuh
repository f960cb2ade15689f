// The grid of a sequence kernel, and its instantiation for a call.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/matrix_state/call.h"

namespace jax_rwkv {

// Block x is a (row, head), and block y a segment of its sequence.
inline dim3 head_grid(const Sequences& all, int segments = 1) {
  return dim3(all.batch * all.heads, segments);
}

// Calls visit with a constant: the smallest of 32, 64 and 128, from kLeast up, that holds `size`.
template <int kLeast, class Visit>
cudaError_t with_head_size(int size, Visit visit) {
  if constexpr (kLeast < 128) {
    if (size > kLeast) return with_head_size<2 * kLeast>(size, visit);
  }
  return visit(std::integral_constant<int, kLeast>{});
}

// Calls visit(null pointer to Rules<T, W, N>, device), for 16-bit activations T and log decays W,
// which are T or float.
template <template <class, class, int> class Rules, int kLeast, class Visit>
cudaError_t with_rule(const Sequences& all, Visit visit) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const auto with_types = [&](auto t, auto w) {
    return with_head_size<kLeast>(all.head_size, [&](auto n) {
      return visit(static_cast<Rules<decltype(t), decltype(w), decltype(n)::value>*>(nullptr),
                   device);
    });
  };
  const auto with_decay = [&](auto t) {
    return all.decay_dtype == DType::kFloat32 ? with_types(t, float{}) : with_types(t, t);
  };
  return all.dtype == DType::kBFloat16 ? with_decay(BFloat16{}) : with_decay(Float16{});
}

}  // namespace jax_rwkv

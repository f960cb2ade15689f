// Products whose operands are one bfloat16 part or, in a precise chunk, two.
#pragma once

#include "kernels/common/tiles.cuh"

namespace jax_rwkv {

template <bool kPrecise>
__device__ inline auto operand(const Accumulator& x) {
  if constexpr (kPrecise) {
    return split(x);
  } else {
    return pack(x);
  }
}

// The low part lies in the slice after the high one.
template <bool kPrecise, bool kTransposed = false, class Store>
__device__ inline auto load_operand(Store& from, int slice) {
  const Fragment high = load<kRight, kTransposed>(from, slice);
  if constexpr (kPrecise) {
    return SplitFragment{high, load<kRight, kTransposed>(from, slice + 1)};
  } else {
    return high;
  }
}

template <bool kTransposed = false, class Store>
__device__ inline void store_parts(Store& to, int slice, const SplitFragment& x) {
  store<kTransposed>(to, slice, x.high);
  store<kTransposed>(to, slice + 1, x.low);
}

__device__ inline SplitFragment operator&(const SplitFragment& x, const Fragment& mask) {
  return {x.high & mask, x.low & mask};
}
__device__ inline SplitFragment operator|(const SplitFragment& x, const SplitFragment& y) {
  return {x.high | y.high, x.low | y.low};
}

__device__ inline void add_product(Accumulator& sum, const SplitFragment& left,
                                   const Fragment& right) {
  add_product(sum, left.low, right);
  add_product(sum, left.high, right);
}
__device__ inline void add_product(Accumulator& sum, const Fragment& left,
                                   const SplitFragment& right) {
  add_product(sum, left, right.low);
  add_product(sum, left, right.high);
}
__device__ inline void add_product(Accumulator& sum, const SplitFragment& left,
                                   const SplitFragment& right) {
  add_product(sum, left.low, right.high);
  add_product(sum, left.high, right);
}

}  // namespace jax_rwkv

// What a segment does to the state, or to its gradient; see segments.cuh.
#pragma once

#include "kernels/common/segments.cuh"
#include "kernels/wkv7/advance.cuh"
#include "kernels/wkv7/prepare.cuh"

namespace jax_rwkv::wkv7 {

// Going backward, dY takes V's place among the inputs.
template <Direction kWay, class T, class W, int N>
struct Summary : SweepStages<T, W, N> {
  static constexpr Direction kDirection = kWay;
  static constexpr int kHeadSize = N;

  __device__ static void advance(SweepSlot<W, N>& slot, ValueRows<N>& offset,
                                 ValueRows<N>& transition) {
    wkv7::advance<kWay>(offset, slot.keyed, slot.prepared,
                        load_transposed<kLeft>(slot.v, warp_index()));
    wkv7::advance<kWay>(transition, slot.keyed, slot.prepared, {});
  }
};

}  // namespace jax_rwkv::wkv7

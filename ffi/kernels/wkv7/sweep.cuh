// WKV-7 as the rule of a sweep; see matrix_state/sweep.cuh.
#pragma once

#include "kernels/matrix_state/sweep.cuh"
#include "kernels/wkv7/advance.cuh"
#include "kernels/wkv7/prepare.cuh"

namespace jax_rwkv::wkv7 {

template <class T, class W, int N>
struct Sweep {
  static constexpr int kHeadSize = N;
  static constexpr bool kSummarises = false, kPreparesBatch = true, kStaggersCopies = true;
  using Activation = T;
  using Record = wkv7::Record<N>;

  struct Slot {
    Keyed<Slices<uint16_t, N>> keyed;
    Slices<uint16_t, N> v;
    union {
      Slices<W, N> w;
      Prepared<N> prepared;
    };
  };

  __device__ static void fetch(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
    fetch_inputs(slot, inputs, mover);
  }

  template <class AnySlot>
  __device__ static void prepare(AnySlot* slots, int count, const Inputs&, ChunkFlags flags) {
    const int c = warp_index() % kMaxBatchChunks<N>;
    AnySlot& slot = slots[c];
    constexpr int kMembers = kSlices<N> / kMaxBatchChunks<N>;
    if (c < count) wkv7::prepare<T, kMembers>(slot.keyed, flags, slot.w, slot.prepared);
  }

  template <Direction kDirection, class AnySlot>
  __device__ static Advanced advance(ValueRows<N>& state, AnySlot& slot, const Fragment& given) {
    return wkv7::advance<kDirection>(state, slot.keyed, slot.prepared, as_operand<T>(given));
  }
};

}  // namespace jax_rwkv::wkv7

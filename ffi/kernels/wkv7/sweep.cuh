// WKV-7 as the rule of a sweep; see matrix_state/sweep.cuh.
#pragma once

#include "kernels/wkv7/advance.cuh"
#include "kernels/wkv7/prepare.cuh"

namespace jax_rwkv::wkv7 {

template <class T, class W, int N>
struct Sweep {
  static constexpr int kHeadSize = N;
  static constexpr bool kSummarises = false, kPreparesBatch = false;
  using Activation = T;
  using Record = wkv7::Record<N>;

  struct Slot {
    Keyed<HalfTile<N>> keyed;
    HalfTile<N> v;
    union {
      Tile<W, N> w;
      Prepared<N> prepared;
    };
  };

  __device__ static void fetch(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
    fetch_inputs(slot, inputs, mover);
  }

  __device__ static void prepare(Slot& slot, const Inputs&, ChunkFlags flags) {
    convert_to_bfloat16<T>(slot.v);
    wkv7::prepare<T>(slot.keyed, slot.w, flags, slot.prepared);
  }

  template <Direction kDirection>
  __device__ static Advanced advance(ValueRows<N>& state, Slot& slot, const Fragment& given) {
    return wkv7::advance<kDirection>(state, slot.keyed, slot.prepared, given);
  }
};

}  // namespace jax_rwkv::wkv7

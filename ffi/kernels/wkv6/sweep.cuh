// WKV-5 and WKV-6 as the rule of a sweep; see matrix_state/sweep.cuh.
#pragma once

#include "kernels/wkv6/chunk.cuh"

namespace jax_rwkv::wkv6 {

struct Advanced {
  Accumulator output;
};

template <int N>
struct Record {
  template <class Slot>
  __device__ static void save(int, Slot&, const Advanced&) {}

  SavedState<N> entry;
};

template <class T, class W, int N>
struct Sweep {
  static constexpr int kHeadSize = N;
  static constexpr bool kSummarises = false, kPreparesBatch = false;
  static constexpr bool kStaggersCopies = N > 64;  // It pays only where warps share schedulers.
  using Activation = T;
  using Record = wkv6::Record<N>;

  struct Slot {
    HalfTile<N> r, k, v;
    union {
      Tile<W, N> w;
      Prepared<N> prepared;
    };
  };

  __device__ static void fetch(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
    fetch_inputs(slot, inputs, mover);
  }

  __device__ static void prepare(Slot& slot, const Inputs& inputs, ChunkFlags flags) {
    convert_to_bfloat16<T>(slot.v);
    wkv6::prepare<T, W>(slot, of_this_head(inputs.u, N), flags, slot.r, slot.k);
  }

  template <Direction kDirection>
  __device__ static Advanced advance(ValueRows<N>& state, Slot& slot, const Fragment& given) {
    return {wkv6::advance<kDirection>(state, slot.r, slot.k, slot.prepared, given)};
  }
};

}  // namespace jax_rwkv::wkv6

// The delta rule as the rule of a sweep; see matrix_state/sweep.cuh.
#pragma once

#include "kernels/delta_rule/advance.cuh"
#include "kernels/delta_rule/prepare.cuh"
#include "kernels/matrix_state/sweep.cuh"

namespace jax_rwkv::delta_rule {

template <class T, class W, int N>
struct Sweep {
  static constexpr int kHeadSize = N;
  static constexpr bool kSummarises = true, kPreparesBatch = true;
  using Activation = T;
  using Record = delta_rule::Record<N>;

  struct Slot : ChannelTiles<W, N> {
    __device__ Keys<N> keys() {
      if constexpr (kByChannel<W>) {
        return {q, k, this->b, reinterpret_cast<HalfTile<2 * N>*>(&this->w)};
      } else {
        return {q, k, k};
      }
    }

    HalfTile<N> q, k, v;
    Prepared<W, N> prepared;
  };

  __device__ static void fetch(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
    if constexpr (kByChannel<W>) mover.fetch(slot.w, inputs.w);
    mover.grouped().fetch(slot.q, inputs.r);
    mover.grouped().fetch(slot.k, inputs.k);
    mover.fetch(slot.v, inputs.v);
    // The threads that do this have the chunk's first token.
    move_pieces<2 * N>(
        slot.prepared.saved.gates, static_cast<const ChunkGates*>(inputs.gates)[mover.chunk],
        [&](uint4* to, const uint4* from) { ptx::copy_async(to, from, mover.exists); });
  }

  // With a decay for each channel there is much to do, so the warps that have no chunk help.
  __device__ static void prepare(Slot* slots, int count, const Inputs& inputs, ChunkFlags flags) {
    constexpr int kChunks = kMaxBatchChunks<N>;
    const bool has_chunk = warp_index() < count;
    Slot& slot = slots[warp_index() % kChunks];
    Prepared<W, N>& prepared = slot.prepared;
    Saved& saved = prepared.saved;
    if constexpr (kByChannel<W>) {
      constexpr bool kHelped = kSlices<N> > kChunks;
      Overlaps overlaps{};
      if (warp_index() % kChunks < count) {
        constexpr int kCount = kHelped ? kSlices<N> / 2 : kSlices<N>;
        // Past 1, a repeated key's errors alternate in sign and are slow to die away.
        const bool overshoots =
            __any_sync(kWholeWarp, saved.gates.beta[lane_index() % kChunkTokens] > 1.0f);
        overlaps = overlap_by_channel<T, kCount>(slot.keys(), slot.w, prepared.decay,
                                                 warp_index() / kChunks * kCount, overshoots);
        if (kHelped && !has_chunk) overlaps.leave_in(saved);
      }
      if (kHelped) __syncthreads();
      if (!has_chunk) return;
      if (kHelped) overlaps.add_from(saved);
      const PerRow none{{1.0f, 1.0f}};
      pair_tokens(saved, overlaps, none, none, inputs, flags);
    } else {
      if (!has_chunk) return;
      const HeadLogDecays w(saved.gates);
      const PerRow entering = w.over<kUpTo>();
      pair_tokens(saved, overlap_by_head<T>(slot.q, slot.k, w), entering, w.over<kAfter>(), inputs,
                  flags);
      if (lane_index() == 31) prepared.decay.factor = saved.decay = entering.at[1];
    }
    if (lane_index() == 0) prepared.flags = flags;
  }

  template <Direction kDirection>
  __device__ static Advanced advance(ValueRows<N>& state, Slot& slot, const Fragment& given) {
    return delta_rule::advance<kDirection, 1>(&state, slot.keys(), slot.prepared, unpack<T>(given));
  }

  template <Direction kDirection>
  __device__ static void summarise(ValueRows<N> (&both)[2], Slot& slot, const Fragment& given) {
    delta_rule::advance<kDirection, 2>(both, slot.keys(), slot.prepared, unpack<T>(given));
  }
};

}  // namespace jax_rwkv::delta_rule

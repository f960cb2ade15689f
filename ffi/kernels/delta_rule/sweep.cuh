// The delta rule as the rule of a sweep; see matrix_state/sweep.cuh.
#pragma once

#include "kernels/delta_rule/advance.cuh"
#include "kernels/delta_rule/prepare.cuh"
#include "kernels/matrix_state/seams.cuh"

namespace jax_rwkv::delta_rule {

template <class T, class W, int N>
struct Sweep {
  static constexpr int kHeadSize = N;
  static constexpr bool kSummarises = true, kPreparesBatch = true, kStaggersCopies = true;
  using Activation = T;
  using Record = delta_rule::Record<N>;
  using Keys = delta_rule::Keys<T, W, N>;

  struct Slot : ChannelTiles<W, N> {
    __device__ Keys keys() {
      if constexpr (kByChannel<W>) {
        return {q, k, this->b, reinterpret_cast<typename Keys::LowParts*>(&this->w)};
      } else {
        return {q, k, k, reinterpret_cast<typename Keys::LowParts*>(&low_keys)};
      }
    }

    HalfTile<N> q, k, v;
    Prepared<W, N> prepared;
    std::conditional_t<Keys::kAreRounded && !kByChannel<W>, HalfTile<N>, char> low_keys;
  };

  // The log decay of a channel, for the token at `offset` in v.
  __device__ static const float* log_decay(const Inputs& inputs, int64_t offset, int channel) {
    return static_cast<const float*>(inputs.w) +
           (kByChannel<W> ? offset + channel : uint64_t(offset) / N);
  }

  __device__ static void fetch(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
    if constexpr (kByChannel<W>) mover.fetch(slot.w, inputs.w);
    mover.grouped().fetch(slot.q, inputs.r);
    mover.grouped().fetch(slot.k, inputs.k);
    mover.fetch(slot.v, inputs.v);
    const bool of_decay = lane_index() >= kChunkTokens;
    if (!mover.moves_gates || (kByChannel<W> && of_decay)) return;
    Saved& saved = slot.prepared.saved;
    ptx::copy_word_async(
        (of_decay ? saved.log_decay : saved.beta) + lane_index() % kChunkTokens,
        static_cast<const float*>(of_decay ? inputs.w : inputs.gates) + mover.gate.offset,
        mover.gate.real);
  }

  __device__ static void prepare(Slot* slots, int count, const Inputs& inputs, ChunkFlags flags) {
    if constexpr (kByChannel<W>) {
      prepare_by_channel(slots, count, inputs, flags);
    } else if (warp_index() < count) {
      prepare_by_head(slots[warp_index()], inputs, flags);
    }
    if (warp_index() < count && lane_index() == 0) {
      Prepared<W, N>& prepared = slots[warp_index()].prepared;
      prepared.flags = flags;
      prepared.precise = prepared.saved.precise;
    }
  }

  __device__ static void prepare_by_head(Slot& slot, const Inputs& inputs, ChunkFlags flags) {
    Saved& saved = slot.prepared.saved;
    const HeadLogDecays w(saved.log_decay);
    const PerRow entering = w.over<kUpTo>();
    const Accumulator between = w.between();
    PlainOverlaps overlaps = overlap_plainly<T>(slot.q, slot.k, inputs.normalize);
    overlaps.qk = overlaps.qk * between;
    overlaps.kk = overlaps.kk * between;
    const bool precise = weigh_tokens(saved, overlaps, entering, w.over<kAfter>(), inputs, flags);
    pair_tokens(saved, overlaps, flags);
    if (lane_index() == 31) slot.prepared.decay.factor = saved.decay = entering.at[1];
    if constexpr (Keys::kAreRounded) {
#pragma unroll 2
      for (int slice = 0; slice < kSlices<N>; ++slice) store_converted(slot.keys(), slice, precise);
    }
  }

  // There is much to do, so the warps that have no chunk help.
  __device__ static void prepare_by_channel(Slot* slots, int count, const Inputs& inputs,
                                            ChunkFlags flags) {
    constexpr int kChunks = kMaxBatchChunks<N>;
    constexpr bool kHelped = kSlices<N> > kChunks;
    constexpr int kCount = kHelped ? kSlices<N> / 2 : kSlices<N>;
    const bool has_chunk = warp_index() < count;
    Slot& slot = slots[warp_index() % kChunks];
    Saved& saved = slot.prepared.saved;
    Accumulator undecayed{};
    if (has_chunk) {
      const PlainOverlaps plain = overlap_plainly<T>(slot.q, slot.k, inputs.normalize);
      const PerRow none{{1.0f, 1.0f}};
      weigh_tokens(saved, plain, none, none, inputs, flags);
      undecayed = plain.qk;
    }
    kHelped ? __syncthreads() : __syncwarp();
    Overlaps overlaps{};
    if (warp_index() % kChunks < count) {
      overlaps = overlap_by_channel<kCount>(slot.keys(), slot.w, slot.prepared.decay,
                                            warp_index() / kChunks * kCount, saved.precise);
      if (kHelped && !has_chunk) overlaps.leave_in(saved);
    }
    if (kHelped) __syncthreads();
    if (!has_chunk) return;
    if (kHelped) overlaps.add_from(saved);
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      if (row_of(i) == column_of(i)) overlaps.qk.at[i] = undecayed.at[i];
    }
    pair_tokens(saved, overlaps, flags);
  }

  template <Direction kDirection, int kStates = 1>
  __device__ static Advanced advance(ValueRows<N>& first, Slot& slot, const Fragment& given) {
    return delta_rule::advance<kDirection, kStates>(&first, slot.keys(), slot.prepared,
                                                    unpack<T>(given));
  }

  template <Direction kDirection>
  __device__ static void summarise(ValueRows<N> (&both)[2], Slot& slot, const Fragment& given) {
    advance<kDirection, 2>(both[0], slot, given);
  }
};

}  // namespace jax_rwkv::delta_rule

namespace jax_rwkv {

template <class T, class W, int N>
constexpr bool kGuessesSeams<delta_rule::Sweep<T, W, N>> = true;

}  // namespace jax_rwkv

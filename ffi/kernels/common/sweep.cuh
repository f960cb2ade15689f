// The loop that takes a state through a run of chunks, in a block of 2 N threads.
//
// It works a batch of chunks at a time. First each warp prepares one of them, doing all that does
// not depend on the state; then each advances its 16 values through the whole batch. With two
// batches in shared memory, the next arrives meanwhile.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/sequence.cuh"
#include "kernels/common/state_rows.cuh"

namespace jax_rwkv {

// One for each of a multiprocessor's schedulers.
constexpr int kMaxBatchChunks = 4;

struct Pipeline {
  // The deepest that fits the device.
  template <class Slot, int N>
  static Pipeline of(const Device& device) {
    static_assert(kSpanChunks<N> * sizeof(Slot) <= kPortableSharedBytes);
    constexpr int kBytes = sizeof(Slot);
    const int room = device.shared_bytes_per_block / kBytes;
    const int chunks = room >= 2 * kMaxBatchChunks ? kMaxBatchChunks : kSpanChunks<N>;
    const int batches = room >= 2 * chunks ? 2 : 1;
    return {chunks, batches, chunks * batches * kBytes};
  }

  int batch_chunks, batches, shared_bytes;
};

// `stages` has a type Slot, fetch(slot, mover) and prepare(slot, flags). `advance(slot, chunk)` is
// called for the chunks from `first` to before `end`, in order or in reverse, and `drain(slot,
// mover)` once all warps have done that. Both bounds are multiples of a span.
template <Direction kDirection, int N, class Stages, class Advance, class Drain>
__device__ inline void sweep(const HeadSequence<N>& sequence, int first, int end,
                             const Pipeline& pipeline, const Stages& stages, Advance advance,
                             Drain drain) {
  using Slot = typename Stages::Slot;
  const int batch = kSpanChunks<N> == kMaxBatchChunks ? kMaxBatchChunks : pipeline.batch_chunks;
  const int steps = end - first, ring = batch * pipeline.batches;
  const auto chunk_at = [&](int step) {
    return kDirection == kForward ? first + step : end - 1 - step;
  };
  const auto slots_at = [&](int step) {
    return static_cast<Slot*>(ptx::dynamic_shared_memory()) + (step & (ring - 1));
  };
  // Calls visit(slot, mover) for the batch at `step`, which is `ahead` of the window's start.
  const auto move_batch = [&](int step, const FlagWindow<kDirection>& flags, int ahead,
                              auto visit) {
#pragma unroll
    for (int span = 0; span < kMaxBatchChunks; span += kSpanChunks<N>) {
      if (span >= batch || step + span >= steps) break;
#pragma unroll
      for (int c = span; c < span + kSpanChunks<N>; ++c) {
        visit(slots_at(step)[c], sequence.mover(chunk_at(step + c), flags[ahead + c]));
      }
    }
  };
  const auto fetch = [&](Slot& slot, const ChunkMover<N>& mover) { stages.fetch(slot, mover); };

  FlagWindow<kDirection> next_flags(sequence, chunk_at(0));
#pragma unroll 1
  for (int step = 0; step < ring; step += batch) {
    move_batch(step, next_flags, step, fetch);
    ptx::commit_copies();
  }

  for (int step = 0; step < steps; step += batch) {
    Slot* slots = slots_at(step);
    const int count = min(batch, steps - step);
    const FlagWindow<kDirection> flags = next_flags;
    pipeline.batches == 2 ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
    __syncthreads();

    if (warp_index() < count) stages.prepare(slots[warp_index()], flags[warp_index()]);
    next_flags = {sequence, chunk_at(step + batch)};
    __syncthreads();

#pragma unroll 1
    for (int c = 0; c < count; ++c) advance(slots[c], chunk_at(step + c));
    __syncthreads();

    move_batch(step, flags, 0, drain);
    move_batch(step + ring, flags, ring, fetch);
    ptx::commit_copies();
  }
}

}  // namespace jax_rwkv

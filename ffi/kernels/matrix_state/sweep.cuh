// The loop that takes a state through a run of chunks, in a block of 2 N threads.
//
// It works a batch of chunks at a time. First each warp prepares one of them, doing all that does
// not depend on the state; then each advances its 16 values through the whole batch. With two
// batches in shared memory, the last one leaves and the next arrives meanwhile.
#pragma once

#include "kernels/matrix_state/launch.cuh"
#include "kernels/matrix_state/sequence.cuh"
#include "kernels/matrix_state/state_rows.cuh"

namespace jax_rwkv {

// One for each of a multiprocessor's schedulers, if the block has that many warps.
template <int N>
constexpr int kMaxBatchChunks = std::min(kSlices<N>, 4);

struct Pipeline {
  // The deepest that fits the device.
  template <class Rule>
  static Pipeline of(const Device& device) {
    using Slot = typename Rule::Slot;
    constexpr int N = Rule::kHeadSize;
    static_assert(kSpanChunks<N> * sizeof(Slot) <= kPortableSharedBytes);
    constexpr int kBytes = sizeof(Slot);
    const int room = device.shared_bytes_per_block / kBytes;
    const int chunks = room >= 2 * kMaxBatchChunks<N> ? kMaxBatchChunks<N> : kSpanChunks<N>;
    const int batches = room >= 2 * chunks ? 2 : 1;
    return {chunks, batches, chunks * batches * kBytes};
  }

  int batch_chunks, batches, shared_bytes;
};

// Whether a rule has gate(inputs, for_batch), in which each thread rewrites what it fetched.
template <class Rule>
constexpr bool kHasGates = false;

// A `Rule` is a recurrence at one Activation type and kHeadSize. It has a Slot for a chunk, and
// fetch(slot, inputs, mover), prepare(slot, inputs, flags) and advance<direction>(state, slot,
// V^T). With kPreparesBatch all warps call prepare, on the batch's slots and their count. With
// kStaggersCopies half of the warps copy later, so that copies and work overlap.
//
// `advance(slot, chunk)` is called for the chunks from `first` to before `end`, in order or in
// reverse, and `drain(slot, mover)` once all warps have done that. Both bounds are whole spans.
template <Direction kDirection, class Rule, int N, class Advance, class Drain>
__device__ inline void sweep(const HeadSequence<N>& sequence, int first, int end,
                             const Pipeline& pipeline, const Inputs& inputs, Advance advance,
                             Drain drain) {
  using Slot = typename Rule::Slot;
  const int batch =
      kSpanChunks<N> == kMaxBatchChunks<N> ? kMaxBatchChunks<N> : pipeline.batch_chunks;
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
    for (int span = 0; span < kMaxBatchChunks<N>; span += kSpanChunks<N>) {
      if (span >= batch || step < 0 || step + span >= steps) break;
#pragma unroll
      for (int c = span; c < span + kSpanChunks<N>; ++c) {
        visit(slots_at(step)[c], sequence.mover(chunk_at(step + c), flags[ahead + c]));
      }
    }
  };
  const auto fetch = [&](Slot& slot, const ChunkMover<N>& mover) {
    Rule::fetch(slot, inputs, mover);
  };
  const bool overlaps = pipeline.batches == 2;

  FlagWindow<kDirection> next_flags(sequence, chunk_at(-batch));
  if (overlaps) move_batch(0, next_flags, batch, fetch);
  ptx::commit_copies();

  int step = 0;
#pragma unroll 1
  for (; step < steps; step += batch) {
    const FlagWindow<kDirection> flags = next_flags;  // From the last batch on.
    const auto refill = [&] {
      move_batch(step - batch, flags, 0, drain);
      move_batch(step - batch + ring, flags, ring, fetch);
      ptx::commit_copies();
    };
    const auto receive = [&](bool arrives) {
      ptx::wait_for_copies<0>();
      if constexpr (kHasGates<Rule>) {
        if (arrives) Rule::gate(inputs, [&](auto visit) { move_batch(step, flags, batch, visit); });
      }
      __syncthreads();
    };
    constexpr bool kShareSchedulers = kSlices<N> > kMaxBatchChunks<N>;
    const bool copies_later = Rule::kStaggersCopies && overlaps && warp_index() < kSlices<N> / 2;
    receive(overlaps);
    if (!copies_later) refill();
    if (!overlaps) receive(true);

    Slot* slots = slots_at(step);
    const int count = min(batch, steps - step);
    const ChunkFlags own_flags = flags[batch + warp_index() % kMaxBatchChunks<N>];
    if constexpr (Rule::kPreparesBatch) {
      Rule::prepare(slots, count, inputs, own_flags);
    } else if (warp_index() < count) {
      Rule::prepare(slots[warp_index()], inputs, own_flags);
    }
    if (copies_later && !kShareSchedulers) refill();
    next_flags = {sequence, chunk_at(step)};
    __syncthreads();

    if (copies_later && kShareSchedulers) refill();
#pragma unroll 1
    for (int c = 0; c < count; ++c) advance(slots[c], chunk_at(step + c));
  }
  __syncthreads();
  move_batch(step - batch, next_flags, 0, drain);
}

}  // namespace jax_rwkv

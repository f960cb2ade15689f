// The chunked backward pass, for 16-bit inputs.
//
// Work: a block per (row, head, segment) walks the spans from last to first. It prepares the span's
//       chunks, and each warp rebuilds 16 keys of their entry states from the span's record. Then,
//       for each chunk in reverse, a warp has two jobs:
//         for 16 values, it takes the state's gradient G back through the chunk, giving dV;
//         for 16 keys, it finds the other gradients, which are sums over all values.
//       G crosses from the one to the other through shared memory.
// Cost: bound by latency. A slot is refilled as soon as its gradients have left.
//
// A `Rule` has these, and wkv6/backward.cu is the shorter example:
//   Sweep               the rule of the forward pass
//   Slot                a chunk, with `v`, `dy` and `prepared`. Inputs give way to their gradients.
//   Crossing, Extra     more shared memory
//   Terms               a warp's sums over values
//   fetch, prefetch, drain
//   prepare             all warps make a span's slots ready
//   write               adds a chunk's writes to the warp's keys of a state
//   advance             takes G back and returns dV^T
//   advanced            follows that in all warps, and one group of copies before finish_keys
//   add_exit_terms      adds what G gives in one slice of values
//   sum_over_values     adds the rest, calling add_exit_terms for the slices now in the crossing
//   finish_keys         turns the sums into gradients
//   finish              writes what is summed over time
#pragma once

#include "kernels/matrix_state/segments.cuh"

namespace jax_rwkv {

// The part of a record that every span needs.
template <class Record>
constexpr int kPrefetchedBytes = sizeof(Record);

template <class Rule>
struct BackwardShared {
  static constexpr int N = Rule::Sweep::kHeadSize;
  typename Rule::Slot slots[kSpanChunks<N>];
  typename Rule::Crossing g;
  typename Rule::Extra extra;
};

// A key's row of the state needs no other key. `entries[0]` arrives transposed.
template <class Rule, int N>
__device__ inline void rebuild_entry_states(KeyRows<N> (&entries)[kSpanChunks<N>],
                                            BackwardShared<Rule>& shared) {
  Accumulator state[kSlices<N>];
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    entries[0].at[slice] = transpose(entries[0].at[slice]);
    state[slice] = unpack(entries[0].at[slice]);
  }
#pragma unroll
  for (int c = 0; c + 1 < kSpanChunks<N>; ++c) {
    typename Rule::Slot& slot = shared.slots[c];
    const PerRow decay = slot.prepared.decay.by_row(warp_index());
    Fragment writers = column_mask(~0u);
    if (const ChunkFlags flags = slot.prepared.flags; flags.resets()) {
      writers = column_mask(flags.last_document());
      for (Accumulator& part : state) part = {};
    }
    for (Accumulator& part : state) part = part * decay;
    Rule::write(state, slot, writers);
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) entries[c + 1].at[slice] = pack(state[slice]);
  }
}

template <class Rule>
__global__ void __launch_bounds__(2 * Rule::Sweep::kHeadSize, 1)
    backward_kernel(const BackwardCall call, const int checked_seams) {
  if (all_seams_hold<typename Rule::Sweep>(call.sequences, checked_seams)) return;
  constexpr int N = Rule::Sweep::kHeadSize, kChunks = kSpanChunks<N>;
  constexpr int kFirstHeld = Rule::Crossing::kFirstHeld;
  auto& shared = *static_cast<BackwardShared<Rule>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  const int first_span = segment.first / kChunks, last_span = segment.end / kChunks - 1;
  const int warp = warp_index();
  const auto* records = of_this_head(static_cast<const typename Rule::Sweep::Record*>(call.records),
                                     sequence.count(kChunks * kChunkTokens));
  Rule rule{call, sequence};

  // The flags of the span that is fetched next.
  FlagWindow<kForward> flags(sequence, last_span * kChunks);
  const auto fetch = [&](int span, int c) {
    rule.fetch(shared.slots[c], sequence.mover(span * kChunks + c, flags[c]), records[span], c);
  };
#pragma unroll 1
  for (int c = 0; c < kChunks; ++c) fetch(last_span, c);
  ValueRows<N> g;
  segment.read_entry(g, of_this_head(call.d_final_state, N * N), call.gradients.r);

  for (int span = last_span; span >= first_span; --span) {
    const FlagWindow<kForward> own_flags = flags;
    KeyRows<N> entries[kChunks];
    entries[0] = records[span].entry.read_transposed();
    flags = {sequence, (span - 1) * kChunks};
    const auto drain_and_refill = [&](int c) {
      typename Rule::Slot& slot = shared.slots[c];
      rule.drain(slot, sequence.mover(span * kChunks + c, slot.prepared.flags));
      if (span > first_span) fetch(span - 1, c);
    };
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    __syncthreads();

    rule.prepare(shared.slots, own_flags);
    __syncthreads();
    rebuild_entry_states(entries, shared);

#pragma unroll 1
    for (int c = kChunks - 1; c >= 0; --c) {
      typename Rule::Slot& slot = shared.slots[c];
      const KeyRows<N>& entry = entries[kChunks - 1];
      typename Rule::Terms terms{};
      if constexpr (kFirstHeld > 0) {
        shared.g.send(g, 0);
        __syncthreads();
#pragma unroll
        for (int slice = 0; slice < kFirstHeld; ++slice) {
          Rule::add_exit_terms(terms, entry.at[slice], shared.g.receive(slice), {slot, slice});
        }
        __syncthreads();
      }
      shared.g.send(g, kFirstHeld);
      const Fragment dv =
          pack<typename Rule::Sweep::Activation>(Rule::advance(g, slot, shared.extra));
      __syncthreads();

      rule.advanced(slot, span * kChunks + c);
      if (c + 1 < kChunks) drain_and_refill(c + 1);
      ptx::commit_copies();
      // The slots that are refilled last are needed at once, so their data is brought near first.
      constexpr int kLateChunks = kChunks > 2 ? 1 : 2;
      if (c == kLateChunks - 1 && span > first_span) {
#pragma unroll
        for (int late = 0; late < kLateChunks; ++late) {
          rule.prefetch(slot, sequence.mover((span - 1) * kChunks + late, {}));
        }
        prefetch_bytes(&records[span - 1], kPrefetchedBytes<typename Rule::Sweep::Record>);
      }
      Rule::sum_over_values(terms, entry, shared.g, slot, shared.extra);
      // Registers cannot be indexed at run time, so the next state moves up instead.
#pragma unroll
      for (int i = kChunks - 1; i > 0; --i) entries[i] = entries[i - 1];
      __syncthreads();

      store<true>(slot.v, warp, dv);
      rule.finish_keys(terms, slot);
    }
    __syncthreads();
    drain_and_refill(0);
  }
  rule.finish();
  check_seam<kBackward, typename Rule::Sweep>(call.sequences, g);
  if (call.d_state && blockIdx.y == 0) g.write(of_this_head(call.d_state, N * N));
}

template <template <class, class, int> class Rules, int kLeastHeadSize = 32>
cudaError_t launch_backward(const BackwardCall& call, cudaStream_t stream) {
  return with_rule<Rules, kLeastHeadSize>(call.sequences, [&](auto* tag, const Device& device) {
    using Rule = std::remove_pointer_t<decltype(tag)>;
    constexpr int kThreads = 2 * Rule::Sweep::kHeadSize,
                  kBytes = shared_bytes<BackwardShared<Rule>>();
    int segments =
        count_segments<kBackward>(call.sequences, device.resident_blocks(kThreads, kBytes));
    if (call.gradients.sums) segments = std::min(segments, call.gradients.partials);
    const Split split{call.sequences, segments, call.d_final_state, call.gradients.r};
    Inputs inputs = call.inputs;
    inputs.v = call.dy;
    const auto pass = [&](dim3 grid, int checked_seams) {
      return launch(backward_kernel<Rule>, grid, kThreads, kBytes, stream, call, checked_seams);
    };
    return launch_in_segments<kBackward, typename Rule::Sweep>(split, inputs, device, stream, pass);
  });
}

}  // namespace jax_rwkv

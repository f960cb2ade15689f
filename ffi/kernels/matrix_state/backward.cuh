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
//   advanced            follows that in all warps, a group of copies or more before finish_keys
//   add_exit_terms      adds what G gives in one slice of values
//   sum_over_values     adds the rest, calling add_exit_terms for the slices now in the crossing
//   finish_keys         turns the sums into gradients
//   finish              writes what is summed over time
#pragma once

#include "kernels/matrix_state/segments.cuh"

namespace jax_rwkv {

// Such a block has no registers to hold a span's entry states in, and finds each when it is needed.
template <int N>
constexpr bool kShortOfRegisters = N == 128;

// What passes from the owners of values to the owners of keys.
template <class Rule>
struct Exchange {
  typename Rule::Crossing g;
  typename Rule::Extra extra;
};

// The flags of the chunks around the present one. In registers they would be spilled.
struct FlagRing {
  static constexpr int kChunks = 64;

  // The first warp reads the half that holds `chunk`.
  template <int N>
  __device__ void fill(const HeadSequence<N>& sequence, int chunk) {
    const int own = (chunk & -32) + lane_index();
    if (warp_index() == 0) (*this)[own] = sequence.flags(own);
  }

  __device__ ChunkFlags& operator[](int chunk) { return at[chunk & (kChunks - 1)]; }

  ChunkFlags at[kChunks];
};

// The least that a block needs. At head size 128, a rule may use the exchange to prepare a span.
template <class Rule>
struct BackwardShared {
  using Span = typename Rule::Slot[kSpanChunks<Rule::Sweep::kHeadSize>];

  Exchange<Rule> exchange;
  FlagRing flags;
  Span span;
};

// Where it costs no block its place, the next span arrives meanwhile and G crosses in one step.
template <class Rule>
struct RoomyBackwardShared {
  static constexpr int N = Rule::Sweep::kHeadSize;
  using Crossing = typename Rule::Crossing;

  __device__ Crossing* early() {
    return Crossing::kFirstHeld > 0 ? reinterpret_cast<Crossing*>(&early_g) : nullptr;
  }

  Exchange<Rule> exchange;
  FlagRing flags;
  typename BackwardShared<Rule>::Span spans[2];
  std::conditional_t<(Crossing::kFirstHeld > 0), Crossing, char> early_g;
  std::conditional_t<kShortOfRegisters<N>, SavedState<N>, char> entry;
};

// At head size 64, a second span would not fit a block's share of an H100. But chunk 0 is done last
// and needed at once, so it gains most: it takes turns in its own slot and a spare one.
template <int N>
constexpr bool kMayHaveSpareSlot = N == 64;

// A span whose chunk 0 may lie apart.
template <class Slot>
struct SpanWithSpare {
  __device__ Slot& operator[](int c) const { return c ? span[c] : *first; }

  Slot *first, *span;
};

// A key's row of the state needs no other key.
template <class Rule, int N, class Slots>
__device__ inline void rebuild_entry_states(KeyRows<N> (&entries)[kSpanChunks<N>], Slots slots) {
  Accumulator state[kSlices<N>];
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) state[slice] = unpack(entries[0].at[slice]);
#pragma unroll
  for (int c = 0; c + 1 < kSpanChunks<N>; ++c) {
    typename Rule::Slot& slot = slots[c];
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

// Of a chunk: once all warps have taken G through it, once all have their sums, and as each ends.
enum Moment { kAdvanced, kSummed, kFinished };

// Takes G back through a prepared span, whose inputs give way to their gradients. `sync` is the
// warps' barrier. With `early`, G crosses in one step. `read_entry` gives the state on entry to the
// span, and takes the first chunk that this reading serves. `meanwhile` takes a chunk and a Moment.
template <class Rule, int N, class Slots, class Entry, class Sync, class Meanwhile>
__device__ inline void walk_span(Rule& rule, Slots slots, Exchange<Rule>& shared,
                                 typename Rule::Crossing* early, ValueRows<N>& g, Entry read_entry,
                                 Sync sync, Meanwhile meanwhile) {
  constexpr int kChunks = kSpanChunks<N>, kFirstHeld = Rule::Crossing::kFirstHeld;
  KeyRows<N> entries[kChunks];
  if constexpr (!kShortOfRegisters<N>) {
    entries[0] = read_entry(0);
    rebuild_entry_states<Rule>(entries, slots);
  }
#pragma unroll 1
  for (int c = kChunks - 1; c >= 0; --c) {
    typename Rule::Slot& slot = slots[c];
    const KeyRows<N>& entry = entries[kChunks - 1];
    typename Rule::Terms terms{};
    if constexpr (kShortOfRegisters<N>) {
      entries[0] = entries[1] = read_entry(c);
      if (c == 1) rebuild_entry_states<Rule>(entries, slots);
    }
    const auto add_early_terms = [&](typename Rule::Crossing& from) {
#pragma unroll
      for (int slice = 0; slice < kFirstHeld; ++slice) {
        Rule::add_exit_terms(terms, entry.at[slice], from.receive(slice), {slot, slice});
      }
    };
    if constexpr (kFirstHeld > 0) {
      (early ? *early : shared.g).send(g, 0);
      if (!early) {
        sync();
        add_early_terms(shared.g);
        sync();
      }
    }
    shared.g.send(g, kFirstHeld);
    const Fragment dv =
        pack<typename Rule::Sweep::Activation>(Rule::advance(g, slot, shared.extra));
    sync();

    meanwhile(c, kAdvanced);
    if (early) add_early_terms(*early);
    Rule::sum_over_values(terms, entry, shared.g, slot, shared.extra);
    // Registers cannot be indexed at run time, so the next state moves up instead.
#pragma unroll
    for (int i = kChunks - 1; i > 0; --i) entries[i] = entries[i - 1];
    sync();
    meanwhile(c, kSummed);

    store<true>(slot.v, warp_index(), dv);
    rule.finish_keys(terms, slot);
    meanwhile(c, kFinished);
  }
}

template <class Rule, bool kRoomy>
__global__ void __launch_bounds__(2 * Rule::Sweep::kHeadSize, 1)
    backward_kernel(const BackwardCall call, const int checked_seams, const bool has_spare_slot) {
  if (all_seams_hold<typename Rule::Sweep>(call.sequences, checked_seams)) return;
  constexpr int N = Rule::Sweep::kHeadSize, kChunks = kSpanChunks<N>;
  auto& shared = *static_cast<RoomyBackwardShared<Rule>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  const int first_span = segment.first / kChunks, last_span = segment.end / kChunks - 1;
  const auto* records = of_this_head(static_cast<const typename Rule::Sweep::Record*>(call.records),
                                     sequence.count(kChunks * kChunkTokens));
  Rule rule{call, sequence};

  constexpr int kSpans = kRoomy ? 2 : 1;
  const int spares = kMayHaveSpareSlot<N> && has_spare_slot;
  const bool spans_overlap = kRoomy || spares;
  const auto slots_of = [&](int span) {
    if constexpr (kMayHaveSpareSlot<N>) {
      return SpanWithSpare<typename Rule::Slot>{shared.spans[span & spares], shared.spans[0]};
    } else {
      return shared.spans[span & (kSpans - 1)];
    }
  };
  const auto fetch = [&](int span, int c) {
    if (span < first_span) return;
    const int chunk = span * kChunks + c;
    rule.fetch(slots_of(span)[c], sequence.mover(chunk, shared.flags[chunk]), records[span], c);
  };
  const auto drain = [&](int span, int c) {
    typename Rule::Slot& slot = slots_of(span)[c];
    rule.drain(slot, sequence.mover(span * kChunks + c, slot.prepared.flags));
  };
  shared.flags.fill(sequence, last_span * kChunks);
  shared.flags.fill(sequence, last_span * kChunks - 32);
  __syncthreads();
#pragma unroll 1
  for (int c = 0; c < kSpans * kChunks + spares; ++c) {
    fetch(last_span - c / kChunks, c % kChunks);
  }
  ValueRows<N> g;
  segment.read_entry(g, of_this_head(call.d_final_state, N * N), call.gradients.r);
  if constexpr (kRoomy && kShortOfRegisters<N>) shared.entry.fetch(records[last_span].entry);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();

  for (int span = last_span; span >= first_span; --span) {
    const auto slots = slots_of(span);
    ptx::wait_for_copies<kRoomy ? kChunks - 1 : 0>();
    __syncthreads();
    // The entry state arrives while the span is prepared, where G will cross.
    auto& arriving = reinterpret_cast<SavedState<N>&>(shared.exchange.g);
    if constexpr (!kShortOfRegisters<N>) {
      static_assert(sizeof(arriving) == sizeof(shared.exchange.g));
      arriving.fetch(records[span].entry);
      ptx::commit_copies();
    }
    rule.prepare(slots,
                 FlagWindow<kForward>(shared.flags[span * kChunks + lane_index() % kChunks]));
    if (span * kChunks % 32 == 16) shared.flags.fill(sequence, span * kChunks - 32);
    KeyRows<N> entry;
    if constexpr (!kShortOfRegisters<N>) {
      ptx::wait_for_copies<0>();
      __syncwarp();
      entry = arriving.load();
    }
    __syncthreads();

    const auto read_entry = [&](int c) {
      if constexpr (kShortOfRegisters<N> && kRoomy) {
        entry = shared.entry.load();
        __syncwarp();
        if (c == 0 && span > first_span) shared.entry.fetch(records[span - 1].entry);
      } else if constexpr (kShortOfRegisters<N>) {
        entry = records[span].entry.read_transposed().transposed();
      }
      return entry;
    };
    const auto meanwhile = [&](int c, Moment moment) {
      // Copies hold up a warp's loads, so two warps of one scheduler take turns with theirs.
      const Moment turn = kSlices<N> <= 4              ? kAdvanced
                          : kRoomy && warp_index() < 4 ? kFinished
                                                       : kSummed;
      if (moment == kAdvanced) {
        rule.advanced(slots[c], span * kChunks + c);
        if (turn != kAdvanced) ptx::commit_copies();
      }
      if (moment != turn) return;
      // The chunk after this one gives up its slot.
      const int later = span + (c + 1) / kChunks, place = (c + 1) % kChunks;
      if (later == span || (spans_overlap && later <= last_span)) {
        drain(later, place);
        fetch(later - kSpans - (place == 0 ? spares : 0), place);
      }
      ptx::commit_copies();
      // What is fetched last is needed at once, so it is brought near first.
      if constexpr (!kRoomy) {
        constexpr int kLateChunks = kChunks > 2 ? 1 : 2;
        if (spans_overlap || c != kLateChunks - 1 || span == first_span) return;
#pragma unroll
        for (int late = 0; late < kLateChunks; ++late) {
          rule.prefetch(slots[c], sequence.mover((span - 1) * kChunks + late, {}),
                        records[span - 1], late);
        }
        if (kShortOfRegisters<N>) prefetch_whole(records[span - 1].entry);
      }
    };
    walk_span(
        rule, slots, shared.exchange, kRoomy ? shared.early() : nullptr, g, read_entry,
        [] { __syncthreads(); }, meanwhile);
    if (spans_overlap && span > first_span) continue;
    __syncthreads();
    drain(span, 0);
    fetch(span - 1, 0);
    ptx::commit_copies();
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
    constexpr bool kBySlot = kMayHaveSpareSlot<Rule::Sweep::kHeadSize>;
    constexpr int kMoreBytes =
        kBySlot ? kBytes + sizeof(typename Rule::Slot) : sizeof(RoomyBackwardShared<Rule>);
    const int resident = device.resident_blocks(kThreads, kBytes);
    const bool has_room = device.resident_blocks(kThreads, kMoreBytes) == resident;
    const auto kernel = has_room ? backward_kernel<Rule, !kBySlot> : backward_kernel<Rule, false>;
    int segments = count_segments<kBackward>(call.sequences, resident);
    if (call.gradients.sums) segments = std::min(segments, call.gradients.partials);
    const Split split{call.sequences, segments, call.d_final_state, call.gradients.r};
    Inputs inputs = call.inputs;
    inputs.v = call.dy;
    const auto pass = [&](dim3 grid, int checked_seams) {
      return launch(kernel, grid, kThreads, has_room ? kMoreBytes : kBytes, stream, call,
                    checked_seams, has_room);
    };
    return launch_in_segments<kBackward, typename Rule::Sweep>(split, inputs, device, stream, pass);
  });
}

}  // namespace jax_rwkv

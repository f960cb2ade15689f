// The forward pass through RWKV-7's gates and WKV-7; see gated.cuh.
//
// Work: the walkers prepare a span and advance through it. Meanwhile the porters drain the span
//       before, gate the one after, and fetch a third. With less shared memory they overlap less.
// Cost: bound by memory.
#include "kernels/matrix_state/forward.cuh"
#include "kernels/wkv7/gated.cuh"

namespace jax_rwkv::wkv7::gated {
namespace {

using Span = Sweep::Slot[kChunks];
constexpr int kMostSpans = 3;

__device__ inline Sweep::Slot* slots_of(int span, int spans) {
  return static_cast<Span*>(ptx::dynamic_shared_memory())[span % spans];
}

__device__ inline void carry(const GatedForwardCall& call, const HeadSequence<N>& sequence,
                             int first_span, int end_span, int spans) {
  Gates::Parameters p;
  load_parameters(p, of_this_head(call.inputs.u, kGateParameters * N));
  const int behind = min(spans, 2), ahead = spans - behind;
  FlagWindow<kForward> next_flags(sequence, (first_span - ahead - behind) * kChunks);
  for (int span = first_span - ahead; span < end_span + behind; ++span) {
    const FlagWindow<kForward> flags = next_flags;
    next_flags = {sequence, (span + 1 - behind) * kChunks};
    const auto for_chunks = [&](int distance, auto visit) {
      const int own = span + distance;
      if (own < first_span || own >= end_span) return;
      Sweep::Slot* slots = slots_of(own, spans);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        visit(slots[c],
              porter_mover(sequence, own * kChunks + c, flags[(behind + distance) * kChunks + c]));
      }
    };
    for_chunks(-behind, [&](auto& slot, const Mover& mover) { mover.drain(call.y, slot.v); });
    for_chunks(ahead,
               [&](auto& slot, const Mover& mover) { Sweep::fetch(slot, call.inputs, mover); });
    ptx::commit_copies();
    ahead ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
    for_chunks(0, [&](auto& slot, const Mover& mover) {
      const float score = SumOverHead{}(Sweep::gate(slot, call.inputs, p, mover).score_terms(p));
      write(call.bonus_v, mover, piece_of(slot.v, mover));
      if (mover.exists && own_piece() == 0) call.score[mover.offset / N] = score;
    });
    if (span < first_span || span + 1 == end_span + behind) continue;
    hand_over();
    if (spans == 1) hand_over();
  }
}

__global__ void __launch_bounds__(2 * kGroupThreads, 1)
    forward_kernel(const GatedForwardCall call, const int spans) {
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  const int first_span = segment.first / kChunks, end_span = segment.end / kChunks;
  if (porter_index() >= 0) return carry(call, sequence, first_span, end_span, spans);

  auto* records =
      of_this_head(static_cast<Record<N>*>(call.records), sequence.count(kChunks * kChunkTokens));
  ValueRows<N> state;
  segment.read_entry(state, of_this_head(call.state, N * N), call.y);
  for (int span = first_span; span < end_span; ++span) {
    Sweep::Slot* slots = slots_of(span, spans);
    const ChunkFlags flags = sequence.flags(span * kChunks + warp_index());
    hand_over();
    Sweep::prepare(slots, kChunks, call.inputs, flags);
    ptx::sync_group(kWalkers, kGroupThreads);
#pragma unroll 1
    for (int c = 0; c < kChunks; ++c) {
      advance_and_record<Sweep>(state, slots[c], records, span * kChunks + c);
    }
    if (spans == 1) hand_over();
  }
  if (spans > 1) hand_over();
  if (blockIdx.y + 1 == gridDim.y) state.write(of_this_head(call.final_state, N * N));
}

}  // namespace
}  // namespace jax_rwkv::wkv7::gated

namespace jax_rwkv {

cudaError_t Wkv7::gated_forward(const GatedForwardCall& call, cudaStream_t stream) {
  using namespace wkv7::gated;
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const int spans = std::min(device.shared_bytes_per_block / shared_bytes<Span>(), kMostSpans);
  const Split split{call.sequences, wkv7::gated::count_segments<kForward>(call.sequences, device),
                    call.state, call.y};
  if (const cudaError_t status =
          find_entry_states<kForward, Sweep>(split, call.inputs, device, stream)) {
    return status;
  }
  return launch(wkv7::gated::forward_kernel, head_grid(call.sequences, split.segments),
                2 * kGroupThreads, spans * shared_bytes<Span>(), stream, call, spans);
}

}  // namespace jax_rwkv

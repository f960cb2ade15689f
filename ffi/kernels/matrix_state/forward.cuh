// The chunked forward pass, for 16-bit inputs.
//
// Work:     a block per (row, head, segment) sweeps its chunks.
// Cost:     bound by memory.
// Aliasing: final_state may equal state, unless the rule guesses seams. Each element has one owner,
//           or an earlier kernel reads it.
#pragma once

#include "kernels/matrix_state/segments.cuh"

namespace jax_rwkv {

// `Rule` is that of a sweep, whose Record has the state on `entry` and save(c, slot, advanced).
// Y takes V's place.
template <class Rule, int N>
__device__ inline void advance_and_record(ValueRows<N>& state, typename Rule::Slot& slot,
                                          typename Rule::Record* records, unsigned chunk) {
  const int span = chunk / kSpanChunks<N>, c = chunk % kSpanChunks<N>;
  if (records && c == 0) records[span].entry.write(state);
  const auto advanced =
      Rule::template advance<kForward>(state, slot, load_transposed<kLeft>(slot.v, warp_index()));
  __syncwarp();
  store_transposed<typename Rule::Activation>(slot.v, warp_index(), advanced.output);
  if (records) records[span].save(c, slot, advanced);
}

template <class Rule>
__global__ void __launch_bounds__(2 * Rule::kHeadSize, 1)
    forward_kernel(const ForwardCall call, const Pipeline pipeline, const int checked_seams) {
  constexpr int N = Rule::kHeadSize;
  if (all_seams_hold<Rule>(call.sequences, checked_seams)) return;
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  auto* records = of_this_head(static_cast<typename Rule::Record*>(call.records),
                               sequence.count(kSpanChunks<N> * kChunkTokens));
  ValueRows<N> state;
  segment.read_entry(state, of_this_head(call.state, N * N), call.y);

  const auto advance = [&](typename Rule::Slot& slot, unsigned chunk) {
    advance_and_record<Rule>(state, slot, records, chunk);
  };
  sweep<kForward, Rule>(sequence, segment.first, segment.end, pipeline, call.inputs, advance,
                        [&](auto& slot, const auto& mover) { mover.drain(call.y, slot.v); });
  check_seam<kForward, Rule>(call.sequences, state);
  if (blockIdx.y + 1 == gridDim.y) state.write(of_this_head(call.final_state, N * N));
}

template <template <class, class, int> class Rules, int kLeastHeadSize = 32>
cudaError_t launch_forward(const ForwardCall& call, cudaStream_t stream) {
  return with_rule<Rules, kLeastHeadSize>(call.sequences, [&](auto* tag, const Device& device) {
    using Rule = std::remove_pointer_t<decltype(tag)>;
    constexpr int kThreads = 2 * Rule::kHeadSize;
    const Pipeline pipeline = Pipeline::of<Rule>(device);
    const int resident = device.resident_blocks(kThreads, pipeline.shared_bytes);
    const Split split{call.sequences, count_segments<kForward>(call.sequences, resident),
                      call.state, call.y};
    const auto pass = [&](dim3 grid, int checked_seams) {
      return launch(forward_kernel<Rule>, grid, kThreads, pipeline.shared_bytes, stream, call,
                    pipeline, checked_seams);
    };
    return launch_in_segments<kForward, Rule>(split, call.inputs, device, stream, pass);
  });
}

}  // namespace jax_rwkv

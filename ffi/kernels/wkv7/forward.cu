// The chunked forward pass, for 16-bit inputs.
//
// Work:     a block per (row, head, segment) sweeps its chunks.
// Cost:     bound by memory.
// Aliasing: final_state may equal state. Each element has one owner, or an earlier kernel reads it.
#include "kernels/wkv7/summary.cuh"

namespace jax_rwkv::wkv7 {
namespace {

template <class T, class W, int N>
__global__ void __launch_bounds__(2 * N, 1)
    forward_kernel(const ForwardCall call, const Pipeline pipeline) {
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  const int warp = warp_index();
  Record<N>* records = of_this_head(static_cast<Record<N>*>(call.records),
                                    sequence.count(kSpanChunks<N> * kChunkTokens));
  ValueRows<N> state;
  segment.read_entry(state, of_this_head(call.state, N * N), call.y);

  // Y takes V's place.
  const auto advance_chunk = [&](SweepSlot<W, N>& slot, unsigned chunk) {
    const int span = chunk / kSpanChunks<N>, c = chunk % kSpanChunks<N>;
    if (records && c == 0) records[span].entry.write(state);
    const Advanced result =
        advance<kForward>(state, slot.keyed, slot.prepared, load_transposed<kLeft>(slot.v, warp));
    __syncwarp();
    store_transposed<T>(slot.v, warp, result.output);
    if (records) records[span].u[c].write(warp, result.solved);
  };
  sweep<kForward>(sequence, segment.first, segment.end, pipeline, SweepStages<T, W, N>{call.inputs},
                  advance_chunk,
                  [&](auto& slot, const auto& mover) { mover.drain(call.y, slot.v); });
  if (blockIdx.y + 1 == gridDim.y) state.write(of_this_head(call.final_state, N * N));
}

template <class T, class W, int N>
struct Kernels {
  static cudaError_t launch(const ForwardCall& call, const Device& device, cudaStream_t stream) {
    const Pipeline pipeline = Pipeline::of<SweepSlot<W, N>, N>(device);
    const int resident = device.resident_blocks(2 * N, pipeline.shared_bytes);
    const Split split{call.sequences, count_segments<kForward>(call.sequences, resident),
                      call.state, call.y};
    if (const cudaError_t status =
            find_entry_states<Summary<kForward, T, W, N>>(split, call.inputs, device, stream)) {
      return status;
    }
    return jax_rwkv::launch(forward_kernel<T, W, N>, head_grid(call.sequences, split.segments),
                            2 * N, pipeline.shared_bytes, stream, call, pipeline);
  }
};

}  // namespace

cudaError_t chunked_forward(const ForwardCall& call, cudaStream_t stream) {
  return launch_chunked<Kernels>(call, stream);
}

}  // namespace jax_rwkv::wkv7

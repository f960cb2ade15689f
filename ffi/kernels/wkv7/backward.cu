// WKV-7 as the rule of the backward pass; see matrix_state/backward.cuh.
#include "kernels/wkv7/backward.cuh"

namespace jax_rwkv::wkv7 {
namespace {

// Fetches the warp's slice of r, a, b and k again: in a steep chunk, R, A, B and K underflow.
template <int N>
__device__ inline void restore_keyed(Keyed<Slices<uint16_t, N>>& tiles, const Inputs& inputs,
                                     const HeadSequence<N>& sequence, int chunk, ChunkFlags flags) {
  const int row = lane_index() / 2, piece = 2 * warp_index() + lane_index() % 2;
  const ChunkMover<N> mover = sequence.mover(chunk, flags, row);
  mover.fetch_piece(tiles.r, inputs.r, piece);
  mover.fetch_piece(tiles.a, inputs.a, piece);
  mover.fetch_piece(tiles.b, inputs.b, piece);
  mover.fetch_piece(tiles.k, inputs.k, piece);
  ptx::commit_copies();
}

template <class T, class W, int N>
struct Backward : ChunkGradients<T, W, N> {
  using Slot = typename ChunkGradients<T, W, N>::Slot;

  __device__ Backward(const BackwardCall& call, const HeadSequence<N>& sequence)
      : call(call), sequence(sequence) {}

  __device__ void fetch(Slot& slot, const ChunkMover<N>& mover, const Record<N>& record,
                        int c) const {
    fetch_inputs(slot, call.inputs, mover);
    mover.fetch(slot.dy, call.dy);
    ptx::copy_async(&slot.u.pieces[warp_index()][lane_index()],
                    &record.u[c].pieces[warp_index()][lane_index()], true);
  }

  __device__ void prefetch(Slot& slot, const ChunkMover<N>& mover, const Record<N>& record,
                           int c) const {
    for_inputs(slot, call.inputs,
               [&](auto& tile, const void* tensor) { mover.prefetch(tile, tensor); });
    mover.prefetch(slot.dy, call.dy);
    prefetch_whole(record.u[c]);
  }

  __device__ void drain(Slot& slot, const ChunkMover<N>& mover) const {
    drain_gradients(call.gradients, slot, mover);
  }

  template <class Slots>
  __device__ static void prepare(Slots slots, const FlagWindow<kForward>& window) {
    constexpr int kChunks = kSpanChunks<N>, kMembers = kSlices<N> / kChunks;
    const int c = warp_index() % kChunks, member = warp_index() / kChunks;
    Slot& slot = slots[c];
    if (member == 0) convert_to_bfloat16<T>(slot.v);
    if (member == kMembers - 1) convert_to_bfloat16<T>(slot.dy);
    static_assert(kMembers == 1 || kChunks * sizeof(TeamParts) <= sizeof(Exchange<Backward>));
    TeamParts* parts = static_cast<TeamParts*>(ptx::dynamic_shared_memory()) + c;
    wkv7::prepare<T, kMembers>(slot.keyed, window[c], slot.w, slot.prepared, parts);
  }

  __device__ void advanced(Slot& slot, int chunk) const {
    const Prepared<N>& prepared = slot.prepared;
    if (prepared.steep[warp_index()])
      restore_keyed(slot.keyed, call.inputs, sequence, chunk, prepared.flags);
  }

  __device__ static void finish() {}

  const BackwardCall& call;
  const HeadSequence<N>& sequence;
};

}  // namespace
}  // namespace jax_rwkv::wkv7

namespace jax_rwkv {

cudaError_t Wkv7::chunked_backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_backward<wkv7::Backward>(call, stream);
}

}  // namespace jax_rwkv

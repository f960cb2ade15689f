// The chunked forward pass, for 16-bit inputs.
//
// Work:     a block per (row, head) walks the sequence a span at a time. First each warp prepares
//           one of the span's chunks; then each advances its 16 values through all of them.
// Cost:     bound by memory. With two stages, the next span arrives during this one.
// Aliasing: final_state may equal state, since each element has one owner.
#include "kernels/common/launch.cuh"
#include "kernels/wkv7/advance.cuh"
#include "kernels/wkv7/prepare.cuh"

namespace jax_rwkv::wkv7 {
namespace {

template <class W, int N>
struct Slot {
  Keyed<HalfTile<N>> keyed;
  HalfTile<N> v;  // Then Y.
  union {
    Tile<W, N> w;
    Prepared<N> prepared;
  };
};

template <class W, int N>
using Stage = Slot<W, N>[kSpanChunks<N>];

template <class T, class W, int N>
__global__ void __launch_bounds__(kThreads<N>, 1)
    forward_kernel(const ForwardCall call, const int stage_count) {
  constexpr int kChunks = kSpanChunks<N>;
  auto* stages = static_cast<Stage<W, N>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const int spans = sequence.count(kChunks * kChunkTokens), warp = warp_index();
  Record<N>* records = of_this_head(static_cast<Record<N>*>(call.records), spans);

  const auto fetch_span = [&](int span) {
    if (span < spans) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        fetch_inputs(stages[span & (stage_count - 1)][c], call.inputs,
                     sequence.mover(span * kChunks + c));
      }
    }
    ptx::commit_copies();
  };

#pragma unroll 1
  for (int span = 0; span < stage_count; ++span) fetch_span(span);
  ValueRows<N> state;
  state.read(of_this_head(call.state, N * N));

  for (int span = 0; span < spans; ++span) {
    Stage<W, N>& slots = stages[span & (stage_count - 1)];
    const ChunkFlags own_flags = sequence.flags(span * kChunks + warp);
    if (records) {
#pragma unroll
      for (int slice = 0; slice < kSlices<N>; ++slice) {
        records[span].state[warp][slice][lane_index()] = pack(state.at[slice]);
      }
    }
    stage_count == 2 ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
    __syncthreads();

    if (warp < kChunks) {
      Slot<W, N>& slot = slots[warp];
      convert_to_bfloat16<T>(slot.v);
      prepare<T>(slot.keyed, slot.w, own_flags, slot.prepared);
    }
    __syncthreads();

#pragma unroll 1
    for (int c = 0; c < kChunks; ++c) {
      Slot<W, N>& slot = slots[c];
      const Advanced result = advance<kForward>(state, slot.keyed, slot.prepared, slot.v);
      __syncwarp();
      store_transposed<T>(slot.v, warp, result.output);
      if (records) records[span].u[c].write(warp, result.solved);
    }
    __syncthreads();

#pragma unroll
    for (int c = 0; c < kChunks; ++c) sequence.mover(span * kChunks + c).drain(call.y, slots[c].v);
    fetch_span(span + stage_count);
  }
  state.write(of_this_head(call.final_state, N * N));
}

template <class T, class W, int N>
cudaError_t launch_forward(const ForwardCall& call, cudaStream_t stream) {
  constexpr int kStageBytes = sizeof(Stage<W, N>);
  static_assert(kStageBytes <= kPortableSharedBytes);
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const int64_t blocks = call.sequences.batch * call.sequences.heads;
  int stages = device.resident_blocks(2 * kStageBytes) > 0 ? 2 : 1;
#ifdef TUNE
  if (getenv("STAGES")) stages = atoi(getenv("STAGES"));
#endif
  return launch(forward_kernel<T, W, N>, blocks, kThreads<N>, stages * kStageBytes, stream, call,
                stages);
}

}  // namespace

cudaError_t chunked_forward(const ForwardCall& call, cudaStream_t stream) {
  const Sequences& all = call.sequences;
  return with_half_types(all.dtype, all.decay_dtype, [&](auto t, auto w) {
    return with_head_size(all.head_size, [&](auto n) {
      return launch_forward<decltype(t), decltype(w), decltype(n)::value>(call, stream);
    });
  });
}

}  // namespace jax_rwkv::wkv7

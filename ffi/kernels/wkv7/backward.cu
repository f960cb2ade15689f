// The chunked backward pass, for 16-bit inputs.
//
// Work: a block per (row, head, segment) walks the spans from last to first. Each warp prepares one
// chunk,
//       and rebuilds 16 keys of every chunk's entry state from the span's record. Then, for each
//       chunk in reverse, a warp has two jobs:
//         for 16 values, it takes the state's gradient G back through the chunk, giving Z and dV;
//         for 16 keys, it finds the other five gradients, which are sums over all values.
//       G and Z cross from the one to the other through shared memory.
// Cost: bound by shared memory and latency. A slot is refilled as soon as its gradients have left.
#include "kernels/wkv7/key_gradients.cuh"
#include "kernels/wkv7/summary.cuh"

namespace jax_rwkv::wkv7 {
namespace {

// Each input's tile ends up holding its gradient.
template <class W, int N>
struct Slot {
  Keyed<HalfTile<N>> keyed;
  HalfTile<N> v, dy;
  Tile<W, N> w;
  FragmentStore<kSlices<N>> u;  // U^T.
  Prepared<N> prepared;         // Its pairings give way to their gradients.
};

template <class W, int N>
struct Shared {
  Slot<W, N> slots[kSpanChunks<N>];
  FragmentStore<kSlices<N>> z;  // Z^T.
  Crossing<N> g;
};

// With U saved, a key's row of the state needs no other key. `entries[0]` arrives transposed.
template <class W, int N>
__device__ inline void rebuild_entry_states(KeyRows<N> (&entries)[kSpanChunks<N>],
                                            Shared<W, N>& shared) {
  Accumulator state[kSlices<N>];
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    entries[0].at[slice] = transpose(entries[0].at[slice]);
    state[slice] = unpack(entries[0].at[slice]);
  }
#pragma unroll
  for (int c = 0; c + 1 < kSpanChunks<N>; ++c) {
    Slot<W, N>& slot = shared.slots[c];
    Fragment b = load_transposed<kLeft>(slot.keyed.b, warp_index());
    Fragment k = load_transposed<kLeft>(slot.keyed.k, warp_index());
    const PerRow decay = slot.prepared.decay.by_row(warp_index());
    if (const ChunkFlags flags = slot.prepared.flags; flags.resets()) {
      b = b & column_mask(flags.last_document());
      k = k & column_mask(flags.last_document());
      for (Accumulator& part : state) part = {};
    }
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      state[slice] = state[slice] * decay;
      add_product(state[slice], b, load<kRight>(slot.u, slice));
      add_product(state[slice], k, load_transposed<kRight>(slot.v, slice));
      entries[c + 1].at[slice] = pack(state[slice]);
    }
  }
}

// U and V in one slice of values: [token, value].
struct Written {
  template <class W, int N>
  __device__ Written(Slot<W, N>& slot, int slice)
      : u(load_transposed<kRight>(slot.u, slice)), v(load<kRight>(slot.v, slice)) {}
  Fragment u, v;
};

template <class W, int N>
__device__ inline void add_exit_terms(BoundaryTerms& terms, const KeyRows<N>& entry, int slice,
                                      const Written& written, Shared<W, N>& shared) {
  const Fragment g = shared.g.receive(slice);
  add_product(terms.d.b, g, written.u);
  add_product(terms.d.k, g, written.v);
  add_product(terms.through, entry.at[slice], g);
}

// Completes the sums over values: the boundary terms, and one pairing's gradient for each warp.
template <class W, int N>
__device__ inline void sum_over_values(BoundaryTerms& terms, const KeyRows<N>& entry,
                                       Slot<W, N>& slot, Shared<W, N>& shared) {
  const int pairing = warp_index() % kPairings;
  const bool of_r = pairing == kRB || pairing == kRK, of_b = pairing == kRB || pairing == kAB;
  Accumulator d_pairing{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Fragment dy = load<kRight>(slot.dy, slice), z = load_transposed<kRight>(shared.z, slice);
    const Written written(slot, slice);
    add_product(d_pairing, select(of_r, dy, z), select(of_b, written.u, written.v));
    add_product(terms.d.r, entry.at[slice], dy);
    add_product(terms.d.a, entry.at[slice], z);
    if (slice >= kSlices<N> - kCrossingSlices) add_exit_terms(terms, entry, slice, written, shared);
  }
  if (warp_index() < kPairings) {
    const ChunkFlags flags = slot.prepared.flags;
    Fragment masked = pack(d_pairing) & causal_mask(pairing);
    if (flags.resets()) masked = masked & flags.same_document();
    store(slot.prepared.pairings, pairing, masked);
  }
}

// Fetches the warp's slice of r, a, b and k again: in a steep chunk, R, A, B and K underflow.
template <int N>
__device__ inline void restore_keyed(Keyed<HalfTile<N>>& tiles, const Inputs& inputs,
                                     const HeadSequence<N>& sequence, int chunk, ChunkFlags flags) {
  const int row = lane_index() / 2, piece = 2 * warp_index() + lane_index() % 2;
  const ChunkMover<N> mover = sequence.mover(chunk, flags, row);
  mover.fetch_piece(tiles.r, inputs.r, piece);
  mover.fetch_piece(tiles.a, inputs.a, piece);
  mover.fetch_piece(tiles.b, inputs.b, piece);
  mover.fetch_piece(tiles.k, inputs.k, piece);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncwarp();
}

template <class T, class W, int N>
__device__ inline void finish_keys(BoundaryTerms& terms, Slot<W, N>& slot, const Inputs& inputs,
                                   const HeadSequence<N>& sequence, int chunk) {
  const int warp = warp_index();
  Prepared<N>& prepared = slot.prepared;
  const ChunkFlags flags = prepared.flags;
  const LogDecays<W, kChannelRows> w(slot.w, warp);
  const PerRow decay = prepared.decay.by_row(warp);
  if (flags.any()) cut_at_documents(terms, flags);
  KeyGradients result;
  if (prepared.steep) {
    restore_keyed(slot.keyed, inputs, sequence, chunk, flags);
    result =
        steep_gradients<T>(terms, load_keyed<true>(slot.keyed, warp), w, prepared.pairings, decay);
  } else {
    result = mild_gradients(terms, load_keyed<true>(slot.keyed, warp), w, prepared.pairings, decay,
                            flags);
  }
  if (flags.resets()) result.dw = keep_columns(result.dw, ~flags.resets());
  __syncwarp();
  store_transposed<T>(slot.keyed.r, warp, result.d.r);
  store_transposed<T>(slot.keyed.a, warp, result.d.a);
  store_transposed<T>(slot.keyed.b, warp, result.d.b);
  store_transposed<T>(slot.keyed.k, warp, result.d.k);
  store_transposed<W>(slot.w, warp, result.dw);
}

template <class T, class W, int N>
__global__ void __launch_bounds__(2 * N, 1) backward_kernel(const BackwardCall call) {
  constexpr int kChunks = kSpanChunks<N>;
  auto& shared = *static_cast<Shared<W, N>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  const int first_span = segment.first / kChunks, last_span = segment.end / kChunks - 1;
  const int warp = warp_index();
  const Record<N>* records = of_this_head(static_cast<const Record<N>*>(call.records),
                                          sequence.count(kChunks * kChunkTokens));

  const auto fetch = [&](int span, int c, ChunkFlags flags) {
    Slot<W, N>& slot = shared.slots[c];
    const ChunkMover<N> mover = sequence.mover(span * kChunks + c, flags);
    fetch_inputs(slot, call.inputs, mover);
    mover.fetch(slot.dy, call.dy);
    ptx::copy_async(&slot.u.pieces[warp][lane_index()],
                    &records[span].u[c].pieces[warp][lane_index()], true);
    ptx::commit_copies();
  };
  // Slot 0 is refilled last and needed at once, so its data is brought near beforehand.
  const auto prefetch = [&](int span) {
    const ChunkMover<N> mover = sequence.mover(span * kChunks, {});
    for_inputs(shared.slots[0], call.inputs,
               [&](auto& tile, const void* tensor) { mover.prefetch(tile, tensor); });
    mover.prefetch(shared.slots[0].dy, call.dy);
    prefetch_bytes(&records[span], sizeof(SavedState<N>) + sizeof(records->u[0]));
  };

  // Lane c of `flags` has chunk c of the span.
  FlagWindow<kForward> flags(sequence, last_span * kChunks);
#pragma unroll 1
  for (int c = 0; c < kChunks; ++c) fetch(last_span, c, flags[c]);
  ValueRows<N> g;
  segment.read_entry(g, of_this_head(call.d_final_state, N * N), call.gradients.r);

  for (int span = last_span; span >= first_span; --span) {
    const ChunkFlags own_flags = flags[warp];
    KeyRows<N> entries[kChunks];
    entries[0] = records[span].entry.read_transposed();
    flags = {sequence, (span - 1) * kChunks};
    const auto drain_and_refill = [&](int c) {
      Slot<W, N>& slot = shared.slots[c];
      drain_gradients(call.gradients, slot,
                      sequence.mover(span * kChunks + c, slot.prepared.flags));
      if (span > first_span) fetch(span - 1, c, flags[c]);
    };
    ptx::wait_for_copies<0>();
    __syncthreads();

    if (warp < kChunks) {
      Slot<W, N>& slot = shared.slots[warp];
      convert_to_bfloat16<T>(slot.v);
      convert_to_bfloat16<T>(slot.dy);
      prepare<T>(slot.keyed, slot.w, own_flags, slot.prepared);
    }
    __syncthreads();
    rebuild_entry_states(entries, shared);

#pragma unroll 1
    for (int c = kChunks - 1; c >= 0; --c) {
      Slot<W, N>& slot = shared.slots[c];
      const KeyRows<N>& entry = entries[kChunks - 1];
      BoundaryTerms terms{};
      if constexpr (kSlices<N> > kCrossingSlices) {
        shared.g.send(g, 0);
        __syncthreads();
#pragma unroll
        for (int slice = 0; slice < kCrossingSlices; ++slice) {
          add_exit_terms(terms, entry, slice, Written(slot, slice), shared);
        }
        __syncthreads();
      }
      shared.g.send(g, kSlices<N> - kCrossingSlices);
      const Advanced result =
          advance<kBackward>(g, slot.keyed, slot.prepared, load_transposed<kLeft>(slot.dy, warp));
      store(shared.z, warp, result.solved);
      const Fragment dv = pack<T>(result.output);
      __syncthreads();

      if (c + 1 < kChunks) drain_and_refill(c + 1);
      if (c == 0 && span > first_span) prefetch(span - 1);
      sum_over_values(terms, entry, slot, shared);
      // Registers cannot be indexed at run time, so the next state moves up instead.
#pragma unroll
      for (int i = kChunks - 1; i > 0; --i) entries[i] = entries[i - 1];
      __syncthreads();

      store<true>(slot.v, warp, dv);
      finish_keys<T>(terms, slot, call.inputs, sequence, span * kChunks + c);
    }
    __syncthreads();
    drain_and_refill(0);
  }
  if (call.d_state && blockIdx.y == 0) g.write(of_this_head(call.d_state, N * N));
}

template <class T, class W, int N>
struct Kernels {
  static cudaError_t launch(const BackwardCall& call, const Device& device, cudaStream_t stream) {
    constexpr int kBytes = shared_bytes<Shared<W, N>>();
    const Split split{
        call.sequences,
        count_segments<kBackward>(call.sequences, device.resident_blocks(2 * N, kBytes)),
        call.d_final_state, call.gradients.r};
    Inputs inputs = call.inputs;
    inputs.v = call.dy;
    if (const cudaError_t status =
            find_entry_states<Summary<kBackward, T, W, N>>(split, inputs, device, stream)) {
      return status;
    }
    return jax_rwkv::launch(backward_kernel<T, W, N>, head_grid(call.sequences, split.segments),
                            2 * N, kBytes, stream, call);
  }
};

}  // namespace

cudaError_t chunked_backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_chunked<Kernels>(call, stream);
}

}  // namespace jax_rwkv::wkv7

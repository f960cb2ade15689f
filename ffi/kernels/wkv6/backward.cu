// WKV-5 and WKV-6 as the rule of the backward pass; see matrix_state/backward.cuh.
#include "kernels/matrix_state/backward.cuh"
#include "kernels/wkv6/sweep.cuh"

namespace jax_rwkv::wkv6 {
namespace {

// For one warp's 16 keys: [key, token].
struct KeyGradients {
  Accumulator r, k, w;
};

// The backward pass of `prepare` for pairs of different tokens. `d_pairing` is dM + dM^T. No term
// of dw cancels another, so it stays accurate where it is tiny.
template <class W>
__device__ inline void add_pairing_terms(KeyGradients& d, const Accumulator& r,
                                         const Accumulator& k, const LogDecays<W, kChannelRows>& w,
                                         const Fragment& d_pairing) {
#pragma unroll
  for (int group = 1; group < kChunkTokens; group *= 2) {
    const Accumulator x = by_role<kChannelRows>(r, k, group);
    const Fragment neighbours = mask_where([=](int t, int s) { return (t ^ s) / group == 1; });
    const Accumulator decay = decay_to_edge<kBefore>(w, group);
    const Accumulator dx = product(pack(x * decay), d_pairing & neighbours) * decay;
    add_by_role(d.r, d.k, dx, group);
    if (group > 1) add_product(d.w, pack(x * dx), beyond_edge<kBefore>(group));
  }
}

template <class T, class W, int N>
struct Backward {
  using Sweep = wkv6::Sweep<T, W, N>;
  using Crossing = jax_rwkv::Crossing<N>;
  struct Extra {};

  // S dY^T and G V^T, the gradients of R and K; and G S^T, of which only the diagonal counts.
  struct Terms {
    Accumulator r, k, through;
  };

  struct Slot {
    HalfTile<N> r, k, v, dy, scaled_r, scaled_k;
    Tile<W, N> w;
    FragmentStore<1> d_pairing;  // dM, mirrored in its diagonal.
    Prepared<N> prepared;
  };

  __device__ void fetch(Slot& slot, const ChunkMover<N>& mover, const Record<N>&, int) const {
    fetch_inputs(slot, call.inputs, mover);
    mover.fetch(slot.dy, call.dy);
  }

  __device__ void prefetch(Slot& slot, const ChunkMover<N>& mover, const Record<N>&, int) const {
    if (!call.inputs.constant_decay) mover.prefetch(slot.w, call.inputs.w);
    mover.prefetch(slot.r, call.inputs.r);
    mover.prefetch(slot.k, call.inputs.k);
    mover.prefetch(slot.v, call.inputs.v);
    mover.prefetch(slot.dy, call.dy);
  }

  __device__ void drain(Slot& slot, const ChunkMover<N>& mover) const {
    drain_gradients(call.gradients, slot, mover);
  }

  template <class Slots>
  __device__ void prepare(Slots slots, const FlagWindow<kForward>& window) const {
    const ChunkFlags flags = window[warp_index()];
    if (warp_index() >= kSpanChunks<N>) return;
    Slot& slot = slots[warp_index()];
    convert_to_bfloat16<T>(slot.v);
    convert_to_bfloat16<T>(slot.dy);
    __syncwarp();
    Accumulator sum{};
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(sum, load<kLeft>(slot.dy, slice), load<kRight>(slot.v, slice));
    }
    wkv6::prepare<T, W>(slot, of_this_head(call.inputs.u, N), flags, slot.scaled_r, slot.scaled_k);
    Fragment lower = pack(sum) & run_mask<kUpTo>();
    if (flags.resets()) lower = lower & flags.same_document();
    store(slot.d_pairing, 0, lower | transpose(lower));
  }

  __device__ static void write(Accumulator (&state)[kSlices<N>], Slot& slot,
                               const Fragment& writers) {
    const Fragment k = load_transposed<kLeft>(slot.scaled_k, warp_index()) & writers;
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(state[slice], k, load_transposed<kRight>(slot.v, slice));
    }
  }

  __device__ static Accumulator advance(ValueRows<N>& g, Slot& slot, Extra&) {
    return wkv6::advance<kBackward>(g, slot.scaled_r, slot.scaled_k, slot.prepared,
                                    load_transposed<kLeft>(slot.dy, warp_index()));
  }

  __device__ static void advanced(Slot&, int) {}

  // V in one slice of values.
  struct Written {
    __device__ Written(Slot& slot, int slice) : v(load<kRight>(slot.v, slice)) {}
    Fragment v;
  };

  __device__ static void add_exit_terms(Terms& terms, const Fragment& entry, const Fragment& g,
                                        const Written& written) {
    add_product(terms.k, g, written.v);
    add_product(terms.through, entry, g);
  }

  __device__ static void sum_over_values(Terms& terms, const KeyRows<N>& entry, Crossing& g,
                                         Slot& slot, Extra&) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(terms.r, entry.at[slice], load<kRight>(slot.dy, slice));
      if (slice >= Crossing::kFirstHeld) {
        add_exit_terms(terms, entry.at[slice], g.receive(slice), {slot, slice});
      }
    }
  }

  __device__ void finish_keys(Terms& terms, Slot& slot) {
    const int warp = warp_index();
    const ChunkFlags flags = slot.prepared.flags;
    if (flags.any()) {
      terms.r = keep_columns(terms.r, flags.first_document());
      terms.k = keep_columns(terms.k, flags.last_document());
      if (flags.resets()) {
        // The sums over tokens would carry a NaN state into the next document's gradients.
        terms.r = keep_finite(terms.r);
        terms.through = {};
      }
    }
    const LogDecays<W, kChannelRows> w(slot.w, warp);
    const Accumulator r = unpack<T>(load_transposed<kLeft>(slot.r, warp));
    const Accumulator k = unpack<T>(load_transposed<kLeft>(slot.k, warp));
    const Fragment d_pairing = load<kRight>(slot.d_pairing, 0);

    KeyGradients d{terms.r * exp(w.template sum<kBefore>()),
                   terms.k * exp(w.template sum<kAfter>()),
                   row_sums(diagonal(terms.through) * slot.prepared.decay.by_row(warp))};
    add_product(d.w, pack(r * d.r), ones(run_mask<kAfter>()));
    add_product(d.w, pack(k * d.k), ones(run_mask<kBefore>()));
    add_pairing_terms(d, r, k, w, d_pairing);

    // Every row becomes the diagonal of dM.
    const Accumulator d_own = product(ones(column_mask(~0u)), d_pairing & neighbour_mask(0));
    const Accumulator d_rk = d_own * bonus;
    add_rows(du, d_own * r * k);
    __syncwarp();
    store_transposed<T>(slot.r, warp, d.r + d_rk * k);
    store_transposed<T>(slot.k, warp, d.k + d_rk * r);
    if (kIsFloat32<W> && call.inputs.constant_decay) {
      add_rows(dw, flags.any() ? keep_columns(d.w, flags.real()) : d.w);
    } else {
      store_transposed<W>(slot.w, warp, d.w);
    }
  }

  __device__ void finish() const {
    const PerRow all_du = across_lanes(du), all_dw = across_lanes(dw);
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      write_sums<N>(call.gradients, blockIdx.y, gridDim.y,
                    kFragmentSize * warp_index() + row_of(2 * half), all_du.at[half],
                    all_dw.at[half]);
    }
  }

  const BackwardCall& call;
  const HeadSequence<N>& sequence;
  const PerRow bonus = by_row(of_this_head(call.inputs.u, N) + kFragmentSize * warp_index());
  PerRow du{}, dw{};  // This lane's part of the sums over time.
};

}  // namespace
}  // namespace jax_rwkv::wkv6

namespace jax_rwkv {

cudaError_t Wkv6::chunked_backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_backward<wkv6::Backward>(call, stream);
}

}  // namespace jax_rwkv

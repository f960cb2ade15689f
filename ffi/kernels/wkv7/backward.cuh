// The part of WKV-7's backward rule that works on prepared slots; see matrix_state/backward.cuh.
#pragma once

#include "kernels/matrix_state/backward.cuh"
#include "kernels/wkv7/key_gradients.cuh"
#include "kernels/wkv7/sweep.cuh"

namespace jax_rwkv::wkv7 {

template <class T, class W, int N>
struct ChunkGradients {
  using Sweep = wkv7::Sweep<T, W, N>;
  using Crossing = jax_rwkv::Crossing<N>;
  using Terms = BoundaryTerms;
  using Extra = FragmentStore<kSlices<N>>;  // Z^T.

  struct Slot {
    Keyed<Slices<uint16_t, N>> keyed;
    Slices<uint16_t, N> v, dy;
    Slices<W, N> w;
    FragmentStore<kSlices<N>> u;  // U^T.
    Prepared<N> prepared;         // Its pairings give way to their gradients.
  };

  __device__ static void write(Accumulator (&state)[kSlices<N>], Slot& slot,
                               const Fragment& writers) {
    const Fragment b = load_transposed<kLeft>(slot.keyed.b, warp_index()) & writers;
    const Fragment k = load_transposed<kLeft>(slot.keyed.k, warp_index()) & writers;
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(state[slice], b, load<kRight>(slot.u, slice));
      add_product(state[slice], k, load_transposed<kRight>(slot.v, slice));
    }
  }

  __device__ static Accumulator advance(ValueRows<N>& g, Slot& slot, Extra& z_store) {
    const Advanced advanced = wkv7::advance<kBackward>(
        g, slot.keyed, slot.prepared, load_transposed<kLeft>(slot.dy, warp_index()));
    store(z_store, warp_index(), advanced.solved);
    return advanced.output;
  }

  // U and V in one slice of values: [token, value].
  struct Written {
    __device__ Written(Slot& slot, int slice)
        : u(load_transposed<kRight>(slot.u, slice)), v(load<kRight>(slot.v, slice)) {}
    Fragment u, v;
  };

  __device__ static void add_exit_terms(Terms& terms, const Fragment& entry, const Fragment& g,
                                        const Written& written) {
    add_product(terms.d.b, g, written.u);
    add_product(terms.d.k, g, written.v);
    add_product(terms.through, entry, g);
  }

  // The warps also share out the pairings' gradients.
  __device__ static void sum_over_values(Terms& terms, const KeyRows<N>& entry, Crossing& g,
                                         Slot& slot, Extra& z_store) {
    constexpr int kOwn = kSlices<N> < kPairings ? kPairings / kSlices<N> : 1;
    const auto own = [](int i) { return warp_index() + i * kSlices<N>; };
    Accumulator d_pairings[kOwn]{};
    const auto sum = [&](auto pairings) {
#pragma unroll
      for (int slice = 0; slice < kSlices<N>; ++slice) {
        const Fragment dy = load<kRight>(slot.dy, slice);
        const Fragment z = load_transposed<kRight>(z_store, slice);
        const Written written(slot, slice);
#pragma unroll
        for (int i = 0; i < decltype(pairings)::value; ++i) {
          const bool of_r = own(i) == kRB || own(i) == kRK, of_b = own(i) == kRB || own(i) == kAB;
          add_product(d_pairings[i], select(of_r, dy, z), select(of_b, written.u, written.v));
        }
        add_product(terms.d.r, entry.at[slice], dy);
        add_product(terms.d.a, entry.at[slice], z);
        if (slice >= Crossing::kFirstHeld) {
          add_exit_terms(terms, entry.at[slice], g.receive(slice), written);
        }
      }
    };
    if (kSlices<N> > kPairings && warp_index() >= kPairings) {
      return sum(std::integral_constant<int, 0>{});
    }
    sum(std::integral_constant<int, kOwn>{});
    const ChunkFlags flags = slot.prepared.flags;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      // float16 would spill causal_mask's registers, and reload them in every chunk.
      const auto reaches = [&](int t, int s) { return s < t + (~own(i) & 1); };
      static_assert(kRB % 2 == 0 && kRK % 2 == 0);
      Fragment masked =
          pack(d_pairings[i]) & (kIsBFloat16<T> ? causal_mask(own(i)) : mask_where(reaches));
      if (flags.resets()) masked = masked & flags.same_document();
      store(slot.prepared.pairings, own(i), masked);
    }
  }

  __device__ static void finish_keys(Terms& terms, Slot& slot) {
    const int warp = warp_index();
    Prepared<N>& prepared = slot.prepared;
    const ChunkFlags flags = prepared.flags;
    const LogDecays<W, kChannelRows> w(slot.w, warp);
    const PerRow decay = prepared.decay.by_row(warp);
    if (flags.any()) cut_at_documents(terms, flags);
    KeyGradients result;
    if (kMayBeSteep<W> && prepared.steep[warp]) {
      ptx::wait_for_copies<1>();
      __syncwarp();
      result = steep_gradients<T>(terms, load_keyed<true>(slot.keyed, warp), w, prepared.pairings,
                                  decay);
    } else {
      result = mild_gradients(terms, load_keyed<true>(slot.keyed, warp), w, prepared.pairings,
                              decay, flags);
    }
    if (flags.resets()) result.dw = keep_columns(result.dw, ~flags.resets());
    __syncwarp();
    store_transposed<T>(slot.keyed.r, warp, result.d.r);
    store_transposed<T>(slot.keyed.a, warp, result.d.a);
    store_transposed<T>(slot.keyed.b, warp, result.d.b);
    store_transposed<T>(slot.keyed.k, warp, result.d.k);
    store_transposed<std::conditional_t<kMayBeSteep<W>, W, T>>(slot.w, warp, result.dw);
  }
};

}  // namespace jax_rwkv::wkv7

// A WKV-6 chunk, in the notation of docs/kernels.md:
//
//   forward:    Y = R S + M V          S = d S + K^T V
//   backward:  dV = K G + M^T dY       G = d G + R^T dY
//
// Its decay is unbounded, so M always comes from pairing neighbouring groups of tokens, with no
// factor above 1. Of two neighbours the later reads and the earlier writes, so one matrix that has
// r in the one and k in the other stands on both sides of the product.
#pragma once

#include "kernels/matrix_state/decay.cuh"
#include "kernels/matrix_state/state_rows.cuh"
#include "kernels/wkv6/inputs.cuh"

namespace jax_rwkv::wkv6 {

template <int N>
struct Prepared {
  FragmentStore<1> pairing;  // M.
  ChunkDecay<N> decay;
  ChunkFlags flags;
};

// The part of a chunk that does not depend on the state. One warp does it alone. R and K may take
// the place of the slot's r and k, and `prepared` that of w.
template <class T, class W, int N, class Slot>
__device__ inline void prepare(Slot& slot, const float* u, ChunkFlags flags, HalfTile<N>& scaled_r,
                               HalfTile<N>& scaled_k) {
  struct Raw {
    __device__ Raw(Slot& slot, const float* u, int slice)
        : w(slot.w, slice),
          r(load<kLeft>(slot.r, slice)),
          k(load<kLeft>(slot.k, slice)),
          bonus(by_column(u + kFragmentSize * slice)) {}
    LogDecays<W, kTokenRows> w;
    Fragment r, k;
    Accumulator bonus;
  };
  typename ChunkDecay<N>::Totals totals;
  Accumulator own{}, levels[kLevels]{};
  Raw next(slot, u, 0);
#pragma unroll 4
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Raw raw = next;
    // The compiler will not move a load above the stores below.
    if (slice + 1 < kSlices<N>) next = {slot, u, slice + 1};
    const Accumulator r = unpack<T>(raw.r), k = unpack<T>(raw.k);
    // A document's first output is this one sum, whose terms cancel: it needs the low bits.
    const auto [high, low] = split(r * raw.bonus);
    const Fragment own_key = kIsBFloat16<T> ? raw.k : pack(k);
    add_product(own, high, own_key);
    add_product(own, low, own_key);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Fragment x =
          pack(by_role<kTokenRows>(r, k, 1 << level) * decay_to_edge<kBefore>(raw.w, 1 << level));
      add_product(levels[level], x, x);
    }
    totals.keep(slice, raw.w.total());
    store(scaled_r, slice, pack(r * exp(raw.w.template sum<kBefore>())));
    store(scaled_k, slice, pack(k * exp(raw.w.template sum<kAfter>())));
  }

  Fragment pairing = pack(own) & neighbour_mask(0);
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    pairing = pairing | (pack(levels[level]) & neighbour_mask(1 << level));
  }
  if (flags.resets()) pairing = pairing & flags.same_document();
  __syncwarp();
  store(slot.prepared.pairing, 0, pairing);
  totals.publish(slot.prepared.decay);
  if (lane_index() == 0) slot.prepared.flags = flags;
}

// The serial part of a chunk, for one warp's 16 values. `given` is V^T or dY^T, and the result Y^T
// or dV^T.
template <Direction kDirection, int N>
__device__ inline Accumulator advance(ValueRows<N>& state, HalfTile<N>& scaled_r,
                                      HalfTile<N>& scaled_k, Prepared<N>& prepared,
                                      Fragment given) {
  constexpr bool kBack = kDirection == kBackward;
  const ChunkFlags flags = prepared.flags;
  Accumulator output{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    add_product(output, pack(state.at[slice]), load<kRight>(kBack ? scaled_k : scaled_r, slice));
  }
  const Fragment pairing = load<kRight, kBack>(prepared.pairing, 0);
  Fragment carried = given;
  if (flags.any()) {
    output = keep_columns(output, kBack ? flags.last_document() : flags.first_document());
    carried = carried & column_mask(kBack ? flags.first_document() : flags.last_document());
    if (flags.resets()) state = {};
  }
  add_product(output, given, pairing);
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    state.at[slice] = state.at[slice] * prepared.decay.by_column(slice);
    add_product(state.at[slice], carried,
                load_transposed<kRight>(kBack ? scaled_r : scaled_k, slice));
  }
  return output;
}

}  // namespace jax_rwkv::wkv6

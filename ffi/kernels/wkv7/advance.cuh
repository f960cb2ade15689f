// The serial part of a chunk, for one warp's 16 values. Values do not interact, so it has no
// barrier.
//
// The state's gradient obeys the same recurrence with time reversed, readers and writers swapped
// and the pairings transposed:
//
//   forward                         backward
//   U = X (A S + Lak V)             Z  = X^T (B G + Mrb^T dY)
//   Y = R S + Mrb U + Mrk V         dV = K G + Lak^T Z + Mrk^T dY
//   S = d S + B^T U + K^T V         G  = d G + A^T Z + R^T dY
#pragma once

#include "kernels/wkv7/chunk.cuh"

namespace jax_rwkv::wkv7 {

// `given` is V^T or dY^T.
template <Direction kDirection, int N>
__device__ inline Advanced advance(ValueRows<N>& state, Keyed<Slices<uint16_t, N>>& keyed,
                                   Prepared<N>& prepared, Fragment given) {
  constexpr bool kBack = kDirection == kBackward;
  const auto pairing = [&](Pairing which) { return load<kRight, kBack>(prepared.pairings, which); };
  const ChunkFlags flags = prepared.flags;

  Accumulator removed{}, output{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Fragment rounded = pack(state.at[slice]);
    add_product(removed, rounded, load<kRight>(kBack ? keyed.b : keyed.a, slice));
    add_product(output, rounded, load<kRight>(kBack ? keyed.k : keyed.r, slice));
  }
  uint32_t early = ~0u, late = ~0u;  // The masks of this lane's columns among the writers.
  if (flags.any()) {
    const uint32_t readers = kBack ? flags.last_document() : flags.first_document();
    removed = keep_columns(removed, readers);
    output = keep_columns(output, readers);
    if (flags.resets()) {
      // A NaN state shows in its own document's output, and must not reach the next one's.
      removed = keep_finite(removed);
      const Fragment mask = column_mask(kBack ? flags.first_document() : flags.last_document());
      early = mask.pair[0], late = mask.pair[2];
      state = {};
    }
  }

  // The given values' writes fill the gaps in the chain of products that solves for the others.
  const Fragment writers{{early, early, late, late}}, written = given & writers;
  const auto decay_and_write = [&](int half) {
#pragma unroll
    for (int i = 0; i < kSlices<N> / 2; ++i) {
      const int slice = half * kSlices<N> / 2 + i;
      Accumulator& sum = state.at[slice];
      sum = sum * prepared.decay.by_column(slice);
      add_product(sum, written, load_transposed<kRight>(kBack ? keyed.r : keyed.k, slice));
    }
  };
  add_product(removed, given, pairing(kBack ? kRB : kAK));
  add_product(output, given, pairing(kRK));
  const Fragment inverse = pairing(kAB);
  decay_and_write(0);
  const Accumulator unrounded = product(pack(removed), inverse);
  decay_and_write(1);
  const Fragment solved = pack(unrounded), carried = solved & writers;
  add_product(output, solved, pairing(kBack ? kAK : kRB));
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    add_product(state.at[slice], carried,
                load_transposed<kRight>(kBack ? keyed.a : keyed.b, slice));
  }
  return {solved, output};
}

}  // namespace jax_rwkv::wkv7

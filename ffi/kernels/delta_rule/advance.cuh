// The serial part of a chunk, for one warp's 16 values:
//
//   forward:   E = X (A S + V)            Y = R S + M E    S = d S + B^T E
//   backward:  Z = X^T (B G + M^T dY)    dV = Z            G = d G + A^T Z + R^T dY
#pragma once

#include "kernels/delta_rule/chunk.cuh"
#include "kernels/matrix_state/inverse.cuh"
#include "kernels/matrix_state/sequence.cuh"

namespace jax_rwkv::delta_rule {

// A chunk's way from what it reads of a state to what it writes. With kCareful it heeds the flags
// and keeps the low bits.
template <Direction kDirection, bool kCareful>
struct Solver {
  static constexpr bool kBack = kDirection == kBackward;

  __device__ Accumulator times(const Accumulator& x, Pairing which) const {
    const Fragment high = load<kRight, kBack>(saved.pairings, which);
    if (!kCareful) return product(pack(x), high);
    return product(split(x), {high, load<kRight, kBack>(saved.pairings, which + 1)});
  }

  __device__ Accumulator of_readers(const Accumulator& x, const PerToken& factors) const {
    const Accumulator scaled = x * by_column(factors);
    if (!kCareful) return scaled;
    return keep_columns(scaled, kBack ? flags.last_document() : flags.first_document());
  }

  __device__ SplitFragment of_writers(const Accumulator& x, const PerToken& factors) const {
    const Accumulator scaled = x * by_column(factors);
    if (!kCareful) return {pack(scaled), {}};
    return split(keep_columns(scaled, kBack ? flags.first_document() : flags.last_document()));
  }

  // `given` is null for zeros.
  __device__ Accumulator solve(const Accumulator& read, const Accumulator* given) const {
    Accumulator sum = of_readers(read, kBack ? saved.b : saved.a);
    // A NaN state shows in its own document's output, and must not reach the next one's.
    if (kCareful && flags.resets()) sum = keep_finite(sum);
    if (given) sum = sum + (kBack ? times(*given, kScores) : *given);
    return times(sum, kInverse);
  }

  Saved& saved;
  const ChunkFlags flags;
};

// `given` is V^T or dY^T, for the first state. Two states are a summary, which has no output.
template <Direction kDirection, int kStates, class W, int N>
__device__ inline Advanced advance(ValueRows<N>* states, const Keys<N>& keys,
                                   Prepared<W, N>& prepared, const Accumulator& given) {
  constexpr bool kBack = kDirection == kBackward, kHasOutput = !kBack && kStates == 1;
  Saved& saved = prepared.saved;
  const ChunkFlags flags = prepared.flags;
  const bool delicate = saved.delicate;

  Accumulator read[kStates]{}, output{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Fragment readers = load<kRight>(kBack ? keys.b : keys.a, slice);
#pragma unroll
    for (int i = 0; i < kStates; ++i) {
      const Fragment rounded = pack(states[i].at[slice]);
      add_product(read[i], rounded, readers);
      if (kHasOutput) add_product(output, rounded, load<kRight>(keys.r, slice));
    }
  }

  Accumulator solved;
  SplitFragment carried[kStates];
  Fragment carried_dy;
  const auto solve = [&](const auto& solver) {
#pragma unroll
    for (int i = kStates - 1; i >= 0; --i) {
      solved = solver.solve(read[i], i == 0 ? &given : nullptr);
      carried[i] = solver.of_writers(solved, kBack ? saved.a : saved.b);
    }
    if (kHasOutput) output = solver.of_readers(output, saved.r) + solver.times(solved, kScores);
    if (kBack) carried_dy = solver.of_writers(given, saved.r).high;
  };
  if (flags.any() || delicate) {
    solve(Solver<kDirection, true>{saved, flags});
#pragma unroll
    for (int i = 0; i < kStates; ++i) {
      if (flags.resets()) states[i] = {};
    }
  } else {
    solve(Solver<kDirection, false>{saved, flags});
  }

  HalfTile<N>& writers = kBack ? keys.a : keys.b;
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Fragment key = load_transposed<kRight>(writers, slice);
    const Accumulator decay = prepared.decay.by_column(slice);
#pragma unroll
    for (int i = 0; i < kStates; ++i) {
      Accumulator& sum = states[i].at[slice];
      sum = sum * decay;
      if (kBack && i == 0) add_product(sum, carried_dy, load_transposed<kRight>(keys.r, slice));
      add_product(sum, carried[i].high, key);
    }
  }
  if (delicate) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      const Fragment key = load_transposed<kRight>(writers, slice);
#pragma unroll
      for (int i = 0; i < kStates; ++i) add_product(states[i].at[slice], carried[i].low, key);
      if constexpr (kByChannel<W> && !kBack) {
        const Fragment low = load_transposed<kRight>(*keys.b_low, 2 * slice);
#pragma unroll
        for (int i = 0; i < kStates; ++i) add_product(states[i].at[slice], carried[i].high, low);
      }
    }
  }
  return {pack(solved), kBack ? solved : output};
}

}  // namespace jax_rwkv::delta_rule

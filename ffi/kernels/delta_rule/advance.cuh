// The serial part of a chunk, for one warp's 16 values:
//
//   forward:   E = (I + C beta) (A S + V)           Y = R S + M beta E    S = d S + B^T beta E
//   backward:  W = (I + C^T beta) (B G + M^T dY)   dV = beta W            G = d G + A^T dV + R^T dY
#pragma once

#include "kernels/delta_rule/chunk.cuh"
#include "kernels/matrix_state/sequence.cuh"

namespace jax_rwkv::delta_rule {

// A chunk's way from what it reads of a state to what it writes. With kCareful it heeds the flags
// and keeps the low parts.
template <Direction kDirection, bool kCareful>
struct Solver {
  static constexpr bool kBack = kDirection == kBackward;

  __device__ Accumulator plus_times(Accumulator sum, const Accumulator& x, Pairing which) const {
    add_product(sum, operand<kCareful>(x), load_operand<kCareful, !kBack>(saved.pairings, which));
    return sum;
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
    if (given) sum = sum + (kBack ? plus_times({}, *given, kScores) : *given);
    return plus_times(sum, sum * by_column(saved.beta), kSolution);
  }

  Saved& saved;
  const ChunkFlags flags;
};

template <Direction kDirection, int kStates, bool kCareful, class T, class W, int N>
__device__ inline Advanced advance_with(ValueRows<N>* states, const Keys<T, W, N>& keys,
                                        Prepared<W, N>& prepared, const Accumulator& given) {
  constexpr bool kBack = kDirection == kBackward, kHasOutput = !kBack && kStates == 1;
  constexpr bool kAreRounded = Keys<T, W, N>::kAreRounded;
  HalfTile<N>&readers = kBack ? keys.b : keys.a, &writers = kBack ? keys.a : keys.b;
  Saved& saved = prepared.saved;
  const ChunkFlags flags = prepared.flags;
  const bool precise = kCareful && prepared.precise;

  Accumulator read[kStates]{}, output{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Fragment key = load<kRight>(readers, slice);
#pragma unroll
    for (int i = 0; i < kStates; ++i) {
      const Fragment rounded = pack(states[i].at[slice]);
      add_product(read[i], rounded, key);
      if (kHasOutput) add_product(output, rounded, load<kRight>(keys.r, slice));
    }
  }
  if (precise) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      const Fragment key = load<kRight>(readers, slice);
#pragma unroll
      for (int i = 0; i < kStates; ++i) add_product(read[i], split(states[i].at[slice]).low, key);
      if constexpr (kAreRounded) {
        const Fragment low = keys.template low<kRight>(kBack ? kOfB : kOfA, slice);
#pragma unroll
        for (int i = 0; i < kStates; ++i) add_product(read[i], pack(states[i].at[slice]), low);
      }
    }
  }

  const Solver<kDirection, kCareful> solver{saved, flags};
  Accumulator solved, written;
  SplitFragment carried[kStates];
#pragma unroll
  for (int i = kStates - 1; i >= 0; --i) {
    solved = solver.solve(read[i], i == 0 ? &given : nullptr);
    written = solved * by_column(saved.beta);
    carried[i] = solver.of_writers(written, kBack ? saved.a : saved.b);
    if (kCareful && flags.resets()) states[i] = {};
  }
  if (kHasOutput) output = solver.plus_times(solver.of_readers(output, saved.r), written, kScores);
  const Fragment carried_dy = solver.of_writers(given, saved.r).high;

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
  if (precise) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      const Fragment key = load_transposed<kRight>(writers, slice);
#pragma unroll
      for (int i = 0; i < kStates; ++i) add_product(states[i].at[slice], carried[i].low, key);
      if constexpr (kAreRounded) {
        const Fragment low = keys.template low<kRight, true>(kBack ? kOfA : kOfB, slice);
#pragma unroll
        for (int i = 0; i < kStates; ++i) add_product(states[i].at[slice], carried[i].high, low);
      }
    }
  }
  return {solved, kBack ? written : output};
}

// `given` is V^T or dY^T, for the first state. Two states are a summary, which has no output.
template <Direction kDirection, int kStates, class T, class W, int N>
__device__ inline Advanced advance(ValueRows<N>* states, const Keys<T, W, N>& keys,
                                   Prepared<W, N>& prepared, const Accumulator& given) {
  return prepared.flags.any() || prepared.precise
             ? advance_with<kDirection, kStates, true>(states, keys, prepared, given)
             : advance_with<kDirection, kStates, false>(states, keys, prepared, given);
}

}  // namespace jax_rwkv::delta_rule

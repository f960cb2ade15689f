// What one warp makes of a chunk's overlaps: the tokens' factors, and the pairings C and M.
#pragma once

#include "kernels/delta_rule/overlaps.cuh"

namespace jax_rwkv::delta_rule {

// Where a token's row of L beta adds up to more than this for each token, the chunk's sums cancel.
constexpr float kCancellingOverlap = 4.0f / kChunkTokens;

// A write whose beta |k|^2 is past this adds more rounding error than it erases.
constexpr float kOvershoot = 1.1f;

// -L, in all of the chunk.
__device__ inline Accumulator normalised(const Accumulator& kk, const Saved& saved) {
  return kk * by_column(saved.k_norm) * by_row(saved.k_norm);
}

// Fills in the factors, and says whether the chunk is precise. `entering` is the decay from the
// chunk's start to a token, and `leaving` from there to its end, unless the tiles have those.
__device__ inline bool weigh_tokens(Saved& saved, const PlainOverlaps& overlaps,
                                    const PerRow& entering, const PerRow& leaving,
                                    const Inputs& inputs, ChunkFlags flags) {
  bool overshoots = false;
  // The lane that holds a token's square makes its factors.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = 6 * half, token = row_of(first);
    if (token / 2 != column_of(first) / 2) continue;
    const auto square = [&](const Accumulator& x) {
      return token % 2 ? x.at[first + 1] : x.at[first];
    };
    const auto norm = [&](const Accumulator& x) {
      return inputs.normalize ? rsqrtf(square(x) + kNormEpsilon) : 1.0f;
    };
    const float q_norm = inputs.scale * norm(overlaps.qq), k_norm = norm(overlaps.kk);
    const float key_square = square(overlaps.kk) * k_norm * k_norm;
    overshoots |= saved.beta[token] * key_square > kOvershoot;
    if (token == 0) saved.key_square = key_square;
    saved.q_norm[token] = q_norm;
    saved.k_norm[token] = k_norm;
    saved.r[token] = q_norm * entering.at[half];
    saved.a[token] = -k_norm * entering.at[half];
    saved.b[token] = k_norm * leaving.at[half];
  }
  __syncwarp();

  const Fragment lower =
      pack(normalised(overlaps.kk, saved) * by_column(saved.beta)) & run_mask<kBefore>();
  const Fragment sizes = fragment_of([&](int i) { return lower.pair[i] & 0x7fff7fffu; });
  const Accumulator sums = product(sizes, ones(column_mask(~0u)));
  const bool cancels = fmaxf(sums.at[0], sums.at[2]) > kCancellingOverlap * __popc(flags.real());
  const bool precise = __any_sync(kWholeWarp, overshoots || cancels);
  if (lane_index() == 0) saved.precise = precise;
  return precise;
}

// C = L (I + beta C), by substitution in float32. Lanes s and 16 + s both find column s, and each
// stores one of its two parts.
__device__ inline void store_solution(Saved& saved, const Accumulator& lower) {
  auto& rows = reinterpret_cast<float (&)[kChunkTokens][kChunkTokens]>(saved.pairings);
#pragma unroll
  for (int i = 0; i < kLaneElements; i += 2) {
    reinterpret_cast<float2&>(rows[row_of(i)][column_of(i)]) = {lower.at[i], lower.at[i + 1]};
  }
  __syncwarp();
  const int column = lane_index() % kChunkTokens, is_low = lane_index() / kChunkTokens;
  Accumulator halves[2];
  PerToken written;
#pragma unroll
  for (int t = 0; t < kChunkTokens; ++t) {
    float sum = 0.0f;
#pragma unroll
    for (int first = 0; first < t; first += 4) {
      const Quad row = reinterpret_cast<const Quad&>(rows[t][first]);
#pragma unroll
      for (int s = first; s < first + 4; ++s) {
        if (s < t) sum = fmaf(row.at[s % 4], written[s], sum);
      }
    }
    halves[t / 8].at[t % 8] = sum;
    written[t] = fmaf(saved.beta[t], sum, t == column);
  }
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const SplitFragment parts = split(halves[half]);
    reinterpret_cast<Fragment&>(saved.pairings.half_row(kSolution + is_low, column, half)) =
        select(is_low, parts.low, parts.high);
  }
}

__device__ inline void pair_tokens(Saved& saved, const Overlaps& overlaps, ChunkFlags flags) {
  Fragment up_to = run_mask<kUpTo>(), before = run_mask<kBefore>();
  if (flags.resets()) {
    up_to = up_to & flags.same_document();
    before = before & flags.same_document();
  }
  const Accumulator scores = overlaps.qk * by_column(saved.k_norm) * by_row(saved.q_norm);
  const Accumulator opposite = normalised(overlaps.kk, saved);
  store_parts<true>(saved.pairings, kScores, split(scores) & up_to);
  store_solution(saved, accumulator_of([&](int i) {
                   return before.pair[i / 2] >> 16 * (i % 2) & 1 ? -opposite.at[i] : 0.0f;
                 }));
}

}  // namespace jax_rwkv::delta_rule

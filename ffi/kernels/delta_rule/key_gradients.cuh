// The gradients of q, k and the gates, for one warp's 16 keys. Keys do not interact here, so the
// norms count as constants. All matrices are [key, token].
#pragma once

#include "kernels/delta_rule/prepare.cuh"

namespace jax_rwkv::delta_rule {

// What passes through the states at the chunk's two ends.
struct BoundaryTerms {
  Accumulator r, a, b;  // S dY^T, S Z^T and G E^T.
  Accumulator through;  // G S^T, of which only the diagonal counts.
};

// The gradients of the overlaps q k^T and k k^T, and the same without the writer's beta.
enum PairingGradient { kOfQ, kOfK, kOfQWithoutBeta, kOfKWithoutBeta };

struct KeyGradients {
  Accumulator q, k;  // That of k as a reader.
  Accumulator b;     // That of beta k, the writer.
  Accumulator w;
};

// The part that goes through the states. `entering` and `leaving` are the tiles' decays.
__device__ inline KeyGradients boundary_gradients(const BoundaryTerms& terms, const Saved& saved,
                                                  const Accumulator& entering,
                                                  const Accumulator& leaving, ChunkFlags flags) {
  KeyGradients d{terms.r * by_column(saved.r) * entering, terms.a * by_column(saved.a) * entering,
                 terms.b * by_column(saved.b_without_beta) * leaving, diagonal(terms.through)};
  if (flags.any()) {
    d = {keep_columns(d.q, flags.first_document()), keep_columns(d.k, flags.first_document()),
         keep_columns(d.b, flags.last_document()), d.w};
    // The sums over tokens would carry a NaN state into the next document's gradients.
    if (flags.resets()) d = {keep_finite(d.q), keep_finite(d.k), d.b, {}};
  }
  return d;
}

// Turns d.w from what goes through the whole chunk into each token's share of the boundary terms.
__device__ inline void spread_over_tokens(KeyGradients& d, const Accumulator& q,
                                          const Accumulator& k, const Accumulator& beta,
                                          const PerRow& decay) {
  d.w = row_sums(d.w * decay);
  add_product(d.w, pack(q * d.q + k * d.k), ones(run_mask<kFrom>()));
  add_product(d.w, pack(k * beta * d.b), ones(run_mask<kBefore>()));
}

// The backward pass of overlap_by_head, whose decay the pairings' gradients already have. Of d.w
// only the sums of columns count.
__device__ inline void add_pairs_by_head(KeyGradients& d, const Fragment& q, const Fragment& k,
                                         FragmentStore<4>& d_pairings) {
  const Fragment of_q = load<kRight>(d_pairings, kOfQ), of_k = load<kRight>(d_pairings, kOfK);
  add_product(d.q, k, of_q);
  add_product(d.k, k, of_k);
  add_product(d.b, q, load_transposed<kRight>(d_pairings, kOfQWithoutBeta));
  add_product(d.b, k, load_transposed<kRight>(d_pairings, kOfKWithoutBeta));

  // A pair (t, s) counts for the tokens j with s < j <= t.
  const Fragment q_rows = transpose(q), k_rows = transpose(k);
  const SplitFragment pairs =
      split(unpack(of_q) * product(q_rows, k_rows) + unpack(of_k) * product(k_rows, k_rows));
  Accumulator earlier = product(pairs.low, ones(run_mask<kBefore>()));
  add_product(earlier, pairs.high, ones(run_mask<kBefore>()));
  d.w = d.w + keep_where(earlier, [](int t, int j) { return j <= t; });
}

// The backward pass of overlap_by_channel. Within a level a token reads or writes, so a matrix
// with the readers' terms below its diagonal and the writers' above serves both.
__device__ inline void add_pairs_by_channel(KeyGradients& d, const Accumulator& q,
                                            const Accumulator& k, const Accumulator& beta,
                                            const LogDecays<float, kChannelRows>& w,
                                            FragmentStore<4>& d_pairings) {
  const Fragment of_q = load<kRight>(d_pairings, kOfQ);
  const Fragment by_q = load_transposed<kRight>(d_pairings, kOfQWithoutBeta);
  const Fragment of_k =
      load<kRight>(d_pairings, kOfK) | load_transposed<kRight>(d_pairings, kOfKWithoutBeta);
  add_product(d.q, pack(k), of_q & neighbour_mask(0));
  add_product(d.b, pack(q), by_q & neighbour_mask(0));
#pragma unroll
  for (int group = 1; group < kChunkTokens; group *= 2) {
    const Fragment neighbours = mask_where([=](int t, int s) { return (t ^ s) / group == 1; });
    const Accumulator decay = decay_to_edge<kUpTo>(w, group);
    const Fragment key = pack(k * decay);
    const Accumulator dq = product(key, of_q & neighbours) * decay;
    Accumulator dk = product(key, of_k & neighbours);
    add_product(dk, pack(q * decay), by_q & neighbours);
    dk = dk * decay;
    d.q = d.q + dq;
    add_by_role(d.k, d.b, dk, group);
    // A writer's dq is 0.
    const Accumulator moved = q * dq + by_role<kChannelRows>(k, k * beta, group) * dk;
    add_product(d.w, pack(moved), beyond_edge<kUpTo>(group));
  }
}

// Writes the sum of each of x's columns.
__device__ inline void store_column_sums(PerToken& sums, const Accumulator& x) {
  const int lane = lane_index();
  // Each of two lanes keeps one of two sums, and hands over its part of the other.
  const auto trade = [&](float first, float second, int bit) {
    return (lane & bit ? second : first) +
           __shfl_xor_sync(kWholeWarp, lane & bit ? first : second, bit);
  };
  float sum = trade(trade(x.at[0] + x.at[2], x.at[4] + x.at[6], 16),
                    trade(x.at[1] + x.at[3], x.at[5] + x.at[7], 16), 8);
  sum += __shfl_xor_sync(kWholeWarp, sum, 4);
  if (!(lane & 4)) sums[2 * (lane % 4) + lane / 8 % 2 + 8 * (lane / 16)] = sum;
}

}  // namespace jax_rwkv::delta_rule

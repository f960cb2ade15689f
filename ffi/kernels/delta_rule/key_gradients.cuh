// The gradients of q, k and the log decay, for one warp's 16 keys. Keys do not interact here, so
// the norms count as constants. Matrices are [key, token], but for the pairings.
#pragma once

#include "kernels/delta_rule/overlaps.cuh"

namespace jax_rwkv::delta_rule {

// What passes through the states at the chunk's two ends.
struct BoundaryTerms {
  Accumulator r, a, b;  // S dY^T, S W^T and G E^T.
  Accumulator through;  // G S^T, of which only the diagonal counts.
};

// The gradients of the overlaps q k^T and k k^T, each followed by its low part.
enum PairingGradient { kOfQ = 0, kOfK = 2 };

// What turns dY E^T, or W E^T, into the gradient of an overlap.
template <class W>
__device__ inline Accumulator weigh_pairing(const Saved& saved, bool of_q) {
  PerRow readers = by_row(of_q ? saved.q_norm : saved.k_norm);
  const PerRow beta = by_row(saved.beta);
  for (int half = 0; half < 2; ++half) readers.at[half] *= of_q ? 1.0f : -beta.at[half];
  const Accumulator weights = by_column(saved.k_norm) * by_column(saved.beta) * readers;
  return kByChannel<W> ? weights : weights * HeadLogDecays(saved.log_decay).between();
}

template <class W, int N>
__device__ inline void store_pairing(Prepared<W, N>& prepared, bool of_q, const Accumulator& d) {
  Fragment mask = mask_where([=](int t, int s) { return s < t + of_q; });
  if (prepared.flags.resets()) mask = mask & prepared.flags.same_document();
  store_parts(prepared.saved.pairings, of_q ? kOfQ : kOfK, split(d) & mask);
}

__device__ inline void store_diagonal(PerToken& to, const Accumulator& x) {
  const int row = row_of(0);
  if (row / 2 != column_of(0) / 2) return;
  to[row] = row % 2 ? x.at[1] : x.at[0];
  to[row + 8] = row % 2 ? x.at[7] : x.at[6];
}

struct KeyGradients {
  Accumulator q, k, w;
};

// The part that goes through the states. `entering` and `leaving` are the tiles' decays.
template <bool kPrecise>
__device__ inline KeyGradients boundary_gradients(const BoundaryTerms& terms, const Saved& saved,
                                                  const Accumulator& q, const Accumulator& k,
                                                  const Accumulator& entering,
                                                  const Accumulator& leaving, const PerRow& decay,
                                                  ChunkFlags flags) {
  const Accumulator beta = by_column(saved.beta);
  KeyGradients d{terms.r * by_column(saved.r) * entering,
                 terms.a * (by_column(saved.a) * beta) * entering, diagonal(terms.through)};
  Accumulator as_writer = terms.b * (by_column(saved.b) * beta) * leaving;
  if (flags.any()) {
    d = {keep_columns(d.q, flags.first_document()), keep_columns(d.k, flags.first_document()), d.w};
    as_writer = keep_columns(as_writer, flags.last_document());
    // The sums over tokens would carry a NaN state into the next document's gradients.
    if (flags.resets()) d = {keep_finite(d.q), keep_finite(d.k), {}};
  }
  d.w = row_sums(d.w * decay);
  add_product(d.w, operand<kPrecise>(q * d.q + k * d.k), ones(run_mask<kFrom>()));
  add_product(d.w, operand<kPrecise>(k * as_writer), ones(run_mask<kBefore>()));
  d.k = d.k + as_writer;
  return d;
}

// The backward pass of overlap_plainly. The pairings' gradients already have the head's decay.
template <bool kPrecise>
__device__ inline void add_pairs_by_head(KeyGradients& d, const Fragment& q, const Fragment& k,
                                         FragmentStore<4>& d_pairings) {
  add_product(d.q, k, load_operand<kPrecise>(d_pairings, kOfQ));
  add_product(d.k, q, load_operand<kPrecise, true>(d_pairings, kOfQ));
  add_product(
      d.k, k,
      load_operand<kPrecise>(d_pairings, kOfK) | load_operand<kPrecise, true>(d_pairings, kOfK));
}

// What a pairing gives the head's log decay, in the sums of the columns. A pair (t, s) counts for
// the tokens j with s < j <= t.
__device__ inline Accumulator decay_within_pairs(const Accumulator& overlap,
                                                 const SplitFragment& d_pairing) {
  Accumulator earlier{};
  add_product(earlier, split((unpack(d_pairing.high) + unpack(d_pairing.low)) * overlap),
              ones(run_mask<kBefore>()));
  return keep_where(earlier, [](int t, int j) { return j <= t; });
}

// The backward pass of SteepOverlaps. Within a level a token reads or writes, so a matrix with the
// readers' terms below its diagonal and the writers' above serves both.
template <bool kPrecise>
__device__ inline void add_pairs_by_channel(KeyGradients& d, const Accumulator& q,
                                            const Accumulator& k,
                                            const LogDecays<float, kChannelRows>& w,
                                            FragmentStore<4>& d_pairings) {
  const auto of_q = load_operand<kPrecise>(d_pairings, kOfQ);
  const auto by_q = load_operand<kPrecise, true>(d_pairings, kOfQ);
  const auto of_k =
      load_operand<kPrecise>(d_pairings, kOfK) | load_operand<kPrecise, true>(d_pairings, kOfK);
  add_product(d.q, operand<kPrecise>(k), of_q & neighbour_mask(0));
  add_product(d.k, pack(q), of_q & neighbour_mask(0));
  [[maybe_unused]] constexpr int kUnrolled = kPrecise ? 1 : kLevels;
#pragma unroll kUnrolled
  for (int level = 0; level < kLevels; ++level) {
    const Fragment neighbours = mask_where([=](int t, int s) { return (t ^ s) >> level == 1; });
    const Accumulator decay = decay_to_edge<kUpTo>(w, 1 << level);
    const auto key = operand<kPrecise>(k * decay);
    Accumulator dq{}, dk{};
    add_product(dq, key, of_q & neighbours);
    add_product(dk, key, of_k & neighbours);
    add_product(dk, operand<kPrecise>(q * decay), by_q & neighbours);
    dq = dq * decay;
    dk = dk * decay;
    d.q = d.q + dq;
    d.k = d.k + dk;
    add_product(d.w, pack(q * dq + k * dk), beyond_edge<kUpTo>(1 << level));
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

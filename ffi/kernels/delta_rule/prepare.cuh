// The part of a chunk that does not depend on the state. One warp does it, or two.
#pragma once

#include "kernels/delta_rule/chunk.cuh"
#include "kernels/matrix_state/inverse.cuh"

namespace jax_rwkv::delta_rule {

// Where a token's row of L adds up to more than this for each token of the chunk, its sums cancel.
constexpr float kDelicateOverlap = 3.0f / kChunkTokens;

// A chunk's log decays, if the head has one for each token.
class HeadLogDecays {
 public:
  __device__ explicit HeadLogDecays(const ChunkGates& gates) {
    const Accumulator w = by_column(gates.log_decay);
    w_ = split(accumulator_of([&](int i) { return ptx::max_or_nan(w.at[i], kLowestLogDecay); }));
  }

  // [t, s]: the decay from a writer s to a reader t.
  __device__ Accumulator between() const {
    const Fragment up_to = run_mask<kUpTo>(), after = ones(run_mask<kAfter>());
    Accumulator sum = product(w_.low & up_to, after);
    add_product(sum, w_.high & up_to, after);
    return exp(sum);
  }

  template <Run kRun>
  __device__ PerRow over() const {
    Accumulator sum = product(ones(run_mask<kRun>()), w_.low);
    add_product(sum, ones(run_mask<kRun>()), w_.high);
    const Accumulator decay = exp(sum);
    return {{decay.at[0], decay.at[2]}};
  }

 private:
  SplitFragment w_;
};

// Products of q and k as they came, through the decay between them.
struct Overlaps {
  template <class T>
  __device__ void add(const Fragment& q, const Fragment& k) {
    add_product<T>(qk, q, k);
    add_product<T>(kk, k, k);
    add_product<T>(qq, q, q);
  }

  // One warp leaves its share where the results will be, and after a barrier another adds it.
  __device__ void leave_in(Saved& saved) const {
    float* parts = reinterpret_cast<float*>(&saved.pairings) + lane_index();
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      parts[64 * i] = qk.at[i];
      parts[64 * i + 32] = kk.at[i];
      if (row_of(i) == column_of(i)) saved.q_norm[row_of(i)] = qq.at[i];
    }
  }
  __device__ void add_from(const Saved& saved) {
    const float* parts = reinterpret_cast<const float*>(&saved.pairings) + lane_index();
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      qk.at[i] += parts[64 * i];
      kk.at[i] += parts[64 * i + 32];
      qq.at[i] += saved.q_norm[row_of(i)];
    }
    __syncwarp();
  }

  Accumulator qk, kk, qq;  // Of qq only the diagonal counts.
};

template <class T, int N>
__device__ inline Overlaps overlap_by_head(HalfTile<N>& q, HalfTile<N>& k, const HeadLogDecays& w) {
  if constexpr (!kIsBFloat16<T>) {
    convert_to_bfloat16<T>(q);
    convert_to_bfloat16<T>(k);
    __syncwarp();
  }
  Overlaps sums{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    sums.add<BFloat16>(load<kLeft>(q, slice), load<kLeft>(k, slice));
  }
  const Accumulator decay = w.between();
  return {sums.qk * decay, sums.kk * decay, sums.qq};
}

// Makes a slice of the tiles, and of the decay over the chunk.
template <bool kKeepLow, int N>
__device__ inline void store_decayed(const Keys<N>& keys, ChunkDecay<N>& chunk_decay, int slice,
                                     const Accumulator& q, const Accumulator& k,
                                     const LogDecays<float, kTokenRows>& w) {
  const Accumulator so_far = exp(w.sum<kUpTo>());
  store(keys.r, slice, pack(q * so_far));
  store(keys.a, slice, pack(k * so_far));
  const auto [b, b_low] = split(k * exp(w.sum<kAfter>()));
  store(keys.b, slice, b);
  if constexpr (kKeepLow) store(*keys.b_low, 2 * slice, b_low);
  if (row_of(2) == kChunkTokens - 1) {
    reinterpret_cast<float2&>(chunk_decay.at[slice][column_of(2)]) = {so_far.at[2], so_far.at[3]};
    reinterpret_cast<float2&>(chunk_decay.at[slice][column_of(6)]) = {so_far.at[6], so_far.at[7]};
  }
}

// Pairs neighbouring groups of tokens, so that no factor exceeds 1, and decays the tiles. It
// takes kCount slices from `first` on.
template <class T, int kCount, int N>
__device__ inline Overlaps overlap_by_channel(const Keys<N>& keys, Tile<float, N>& logs,
                                              ChunkDecay<N>& chunk_decay, int first,
                                              bool with_low_bits) {
  struct Raw {
    __device__ Raw(const Keys<N>& keys, Tile<float, N>& logs, int slice)
        : w(logs, slice), q(load<kLeft>(keys.r, slice)), k(load<kLeft>(keys.a, slice)) {}
    LogDecays<float, kTokenRows> w;
    Fragment q, k;
  };
  Overlaps sums{};
  // For each level and half of the chunk, eight readers' q above their k, by eight writers.
  float pairs[kLevels][2][4]{};
  const auto add = [&](int level, const Fragment& q, const Fragment& k, const Fragment& writers) {
    const bool across = level == kLevels - 1;  // The later half reads the earlier.
#pragma unroll
    for (int half = across; half < 2; ++half) {
      ptx::mma(pairs[level][half], stack(q, k, half).pair, writers.pair[half - across],
               writers.pair[half - across + 2]);
    }
  };
  Raw next(keys, logs, first);
#pragma unroll 1
  for (int slice = first; slice < first + kCount; ++slice) {
    const Raw raw = next;
    // The compiler will not move a load above the stores below.
    if (slice + 1 < first + kCount) next = {keys, logs, slice + 1};
    sums.add<T>(raw.q, raw.k);
    const Accumulator q = unpack<T>(raw.q), k = unpack<T>(raw.k);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Accumulator decay = decay_to_edge<kUpTo>(raw.w, 1 << level);
      add(level, pack(q * decay), pack(k * decay), pack(k * decay));
    }
    if (with_low_bits) {
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        const Accumulator decay = decay_to_edge<kUpTo>(raw.w, 1 << level);
        const SplitFragment query = split(q * decay), key = split(k * decay);
        add(level, query.low, key.low, key.high);
        add(level, query.high, key.high, key.low);
      }
    }
    __syncwarp();
    store_decayed<true>(keys, chunk_decay, slice, q, k, raw.w);
  }
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      const bool is_across = row_half(i) != i / 4;
      if (is_across != (level == kLevels - 1) || (row_of(i) ^ column_of(i)) >> level != 1) continue;
      sums.qk.at[i] = pairs[level][row_half(i)][i % 2];
      sums.kk.at[i] = pairs[level][row_half(i)][i % 2 + 2];
    }
  }
  return sums;
}

// Fills in all of `saved` but its gates and decay. `entering` is the decay from the chunk's start
// to a token, and `leaving` from there to its end, unless the tiles have those.
__device__ inline void pair_tokens(Saved& saved, const Overlaps& overlaps, const PerRow& entering,
                                   const PerRow& leaving, const Inputs& inputs, ChunkFlags flags) {
  // The lane that holds a token's square makes its factors.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = 6 * half, token = row_of(first);
    if (token / 2 != column_of(first) / 2) continue;
    const auto norm = [&](const Accumulator& x) {
      const float square = token % 2 ? x.at[first + 1] : x.at[first];
      return inputs.normalize ? rsqrtf(square + kNormEpsilon) : 1.0f;
    };
    const float q_norm = inputs.scale * norm(overlaps.qq), k_norm = norm(overlaps.kk);
    saved.q_norm[token] = q_norm;
    saved.k_norm[token] = k_norm;
    saved.r[token] = q_norm * entering.at[half];
    saved.a[token] = -k_norm * entering.at[half];
    saved.b[token] = k_norm * leaving.at[half] * saved.gates.beta[token];
    saved.b_without_beta[token] = k_norm * leaving.at[half];
  }
  __syncwarp();

  const Accumulator writers = by_column(saved.k_norm) * by_column(saved.gates.beta);
  Fragment up_to = run_mask<kUpTo>(), before = run_mask<kBefore>();
  if (flags.resets()) {
    up_to = up_to & flags.same_document();
    before = before & flags.same_document();
  }
  const auto [scores, scores_low] = split(overlaps.qk * writers * by_row(saved.q_norm));
  const Accumulator lower = Accumulator{} - overlaps.kk * writers * by_row(saved.k_norm);
  const Fragment rounded = pack(lower) & before;
  const Fragment sizes = fragment_of([&](int i) { return rounded.pair[i] & 0x7fff7fffu; });
  const Accumulator overlap = product(sizes, ones(column_mask(~0u)));
  const bool delicate = __any_sync(
      kWholeWarp, fmaxf(overlap.at[0], overlap.at[2]) > kDelicateOverlap * __popc(flags.real()));
  const SplitFragment inverse = delicate ? invert(SplitFragment{rounded, split(lower).low & before})
                                         : SplitFragment{invert(rounded), {}};
  store(saved.pairings, kInverse, inverse.high);
  store(saved.pairings, kInverse + 1, inverse.low);
  store(saved.pairings, kScores, scores & up_to);
  store(saved.pairings, kScores + 1, scores_low & up_to);
  if (lane_index() == 0) saved.delicate = delicate;
}

}  // namespace jax_rwkv::delta_rule

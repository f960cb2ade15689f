// The products of a chunk's q and k with its earlier keys, through the decay between them.
#pragma once

#include "kernels/delta_rule/chunk.cuh"

namespace jax_rwkv::delta_rule {

// A chunk's log decays, if the head has one for each token.
class HeadLogDecays {
 public:
  __device__ explicit HeadLogDecays(const PerToken& log_decay) {
    const Accumulator w = by_column(log_decay);
    w_ = split(accumulator_of([&](int i) { return ptx::max_or_nan(w.at[i], kLowestLogDecay); }));
  }

  // [t, s]: the decay from a writer s to a reader t.
  __device__ Accumulator between() const {
    Accumulator sum{};
    add_product(sum, w_ & run_mask<kUpTo>(), ones(run_mask<kAfter>()));
    return exp(sum);
  }

  template <Run kRun>
  __device__ PerRow over() const {
    Accumulator sum{};
    add_product(sum, ones(run_mask<kRun>()), w_);
    const Accumulator decay = exp(sum);
    return {{decay.at[0], decay.at[2]}};
  }

 private:
  SplitFragment w_;
};

// [t, s].
struct Overlaps {
  // One warp leaves its share where the results will be, and after a barrier another adds it.
  __device__ void leave_in(Saved& saved) const {
    float* parts = reinterpret_cast<float*>(&saved.pairings) + lane_index();
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      parts[64 * i] = qk.at[i];
      parts[64 * i + 32] = kk.at[i];
    }
  }
  __device__ void add_from(const Saved& saved) {
    const float* parts = reinterpret_cast<const float*>(&saved.pairings) + lane_index();
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      qk.at[i] += parts[64 * i];
      kk.at[i] += parts[64 * i + 32];
    }
    __syncwarp();
  }

  Accumulator qk, kk;
};

// Those of q and k as they came, with no decay.
struct PlainOverlaps : Overlaps {
  Accumulator qq;
};

template <class T, int N>
__device__ inline Accumulator overlap(HalfTile<N>& readers, HalfTile<N>& writers) {
  Accumulator sum{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    add_product<T>(sum, load<kLeft>(readers, slice), load<kRight>(writers, slice));
  }
  return sum;
}

template <class T, int N>
__device__ inline PlainOverlaps overlap_plainly(HalfTile<N>& q, HalfTile<N>& k, bool with_qq) {
  PlainOverlaps sums{};
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Fragment writers = load<kRight>(k, slice);
    add_product<T>(sums.qk, load<kLeft>(q, slice), writers);
    add_product<T>(sums.kk, load<kLeft>(k, slice), writers);
  }
  if (with_qq) sums.qq = overlap<T>(q, q);
  return sums;
}

// Rewrites a slice of q and k as bfloat16, the type of every product's operands.
template <class T, int N>
__device__ inline void store_converted(const Keys<T, T, N>& keys, int slice, bool precise) {
  const Accumulator q = unpack<T>(load<kLeft>(keys.r, slice));
  const Accumulator k = unpack<T>(load<kLeft>(keys.a, slice));
  __syncwarp();
  store(keys.r, slice, pack(q));
  store(keys.a, slice, pack(k));
  if (precise) store(*keys.low_parts, slice, split(k).low);
}

// A slice of q and k, with a decay for each channel.
struct Decayed {
  __device__ Decayed(const Accumulator& q, const Accumulator& k,
                     const LogDecays<float, kTokenRows>& w)
      : log_so_far(w.sum<kUpTo>()),
        so_far(exp(log_so_far)),
        r(q * so_far),
        a(k * so_far),
        b(k * exp(w.sum<kAfter>())) {}

  __device__ bool is_steep() const {
    const float (&at)[kLaneElements] = log_so_far.at;
    const float lowest = fminf(fminf(at[2], at[3]), fminf(at[6], at[7]));
    return __any_sync(kWholeWarp, lowest < kSteepLogDecay * kChunkTokens);
  }

  template <class T, int N>
  __device__ void store_in(const Keys<T, float, N>& keys, ChunkDecay<N>& chunk_decay, int slice,
                           bool precise) const {
    __syncwarp();
    store(keys.r, slice, pack(r));
    store(keys.a, slice, pack(a));
    store(keys.b, slice, pack(b));
    if (row_of(2) == kChunkTokens - 1) {
      float (&whole)[kFragmentSize] = chunk_decay.at[slice];
      reinterpret_cast<float2&>(whole[column_of(2)]) = {so_far.at[2], so_far.at[3]};
      reinterpret_cast<float2&>(whole[column_of(6)]) = {so_far.at[6], so_far.at[7]};
    }
    if (precise) {
      store(*keys.low_parts, 2 * slice + kOfA, split(a).low);
      store(*keys.low_parts, 2 * slice + kOfB, split(b).low);
    }
  }

  Accumulator log_so_far, so_far, r, a, b;
};

// Pairs neighbouring groups of tokens, so that no factor exceeds 1.
class SteepOverlaps {
 public:
  __device__ void add(const Accumulator& q, const Accumulator& k,
                      const LogDecays<float, kTokenRows>& w, bool precise) {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Accumulator decay = decay_to_edge<kUpTo>(w, 1 << level);
      add(level, pack(q * decay), pack(k * decay), pack(k * decay));
    }
    if (!precise) return;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Accumulator decay = decay_to_edge<kUpTo>(w, 1 << level);
      const SplitFragment query = split(q * decay), key = split(k * decay);
      add(level, query.low, key.low, key.high);
      add(level, query.high, key.high, key.low);
    }
  }

  __device__ void add_to(Overlaps& sums) const {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
#pragma unroll
      for (int i = 0; i < kLaneElements; ++i) {
        const bool is_across = row_half(i) != i / 4;
        if (is_across != (level == kLevels - 1)) continue;
        if ((row_of(i) ^ column_of(i)) >> level != 1) continue;
        sums.qk.at[i] += pairs_[level][row_half(i)][i % 2];
        sums.kk.at[i] += pairs_[level][row_half(i)][i % 2 + 2];
      }
    }
  }

 private:
  __device__ void add(int level, const Fragment& q, const Fragment& k, const Fragment& writers) {
    const bool across = level == kLevels - 1;  // The later half reads the earlier.
#pragma unroll
    for (int half = across; half < 2; ++half) {
      ptx::mma(pairs_[level][half], stack(q, k, half).pair, writers.pair[half - across],
               writers.pair[half - across + 2]);
    }
  }

  // For each level and half of the chunk, eight readers' q above their k, by eight writers.
  float pairs_[kLevels][2][4]{};
};

// Takes kCount slices from `first` on, and decays their tiles. Only s < t counts in the result.
template <int kCount, class T, int N>
__device__ inline Overlaps overlap_by_channel(const Keys<T, float, N>& keys, Tile<float, N>& logs,
                                              ChunkDecay<N>& chunk_decay, int first, bool precise) {
  struct Raw {
    __device__ Raw(const Keys<T, float, N>& keys, Tile<float, N>& logs, int slice)
        : w(logs, slice), q(load<kLeft>(keys.r, slice)), k(load<kLeft>(keys.a, slice)) {}
    LogDecays<float, kTokenRows> w;
    Fragment q, k;
  };
  Overlaps sums{};
  SteepOverlaps steep;
  Raw next(keys, logs, first);
#pragma unroll 1
  for (int slice = first; slice < first + kCount; ++slice) {
    const Raw raw = next;
    // The compiler will not move a load above the stores below.
    if (slice + 1 < first + kCount) next = {keys, logs, slice + 1};
    const Accumulator q = unpack<T>(raw.q), k = unpack<T>(raw.k);
    const Decayed decayed(q, k, raw.w);
    const auto add_mild = [&](auto is_precise) {
      constexpr bool kPrecise = decltype(is_precise)::value;
      const auto writers = operand<kPrecise>(k * exp_of_negative(decayed.log_so_far));
      add_product(sums.qk, operand<kPrecise>(decayed.r), writers);
      add_product(sums.kk, operand<kPrecise>(decayed.a), writers);
    };
    const bool is_steep = decayed.is_steep();
    decayed.store_in(keys, chunk_decay, slice, precise);
    if (is_steep) {
      steep.add(q, k, raw.w, precise);
    } else {
      precise ? add_mild(std::true_type{}) : add_mild(std::false_type{});
    }
  }
  steep.add_to(sums);
  return sums;
}

}  // namespace jax_rwkv::delta_rule

// Products of a chunk's decays over runs of tokens. docs/kernels.md explains the scheme.
//
// Each is the exponential of a sum of log decays, and each sum is a product with a matrix of ones,
// so no sum is the difference of two others and a huge decay cannot swamp its neighbours.
#pragma once

#include "kernels/common/tiles.cuh"

namespace jax_rwkv {

// Its exponential is 0 in float32, and unlike -inf it can be multiplied by 0.
constexpr float kLowestLogDecay = -128.0f;

// A chunk is steep if the mean log decay of its tokens is below this in some channel. In other
// chunks it is safe to divide by a decay, since the quotient stays under 1e14, and the decay's
// gradient is large enough to be found as a difference.
constexpr float kSteepLogDecay = -2.0f;

// A log decay above kSteepLogDecay that a kernel makes for itself. It is in base 2, and scaled so
// that float16 holds 11 bits of it down to 3e-9. So it goes through a product in one part.
struct MildLogDecay : Float16 {
  static constexpr float kScale = 0x1p14f * kLog2E;
  static constexpr uint32_t kPairOfUnits = 0x04000400u;  // 2^-14.
};

template <class W>
constexpr bool kMayBeSteep = !std::is_same_v<W, MildLogDecay>;

// The natural logarithm that 1 stands for in a sum of W.
template <class W>
constexpr float kLogUnit = kMayBeSteep<W> ? 1.0f : 0.6931471805599453f;

// Which tokens s count for token t, within aligned groups of `group` tokens.
enum Run { kUpTo, kBefore, kAfter, kFrom };

template <Run kRun>
__device__ inline bool in_run(int t, int s, int group) {
  const bool ordered = kRun == kUpTo     ? s <= t
                       : kRun == kBefore ? s < t
                       : kRun == kAfter  ? s > t
                                         : s >= t;
  return ordered && (t ^ s) < group;
}

template <Run kRun>
__device__ inline Fragment run_mask(int group = kFragmentSize) {
  return mask_where([=](int t, int s) { return in_run<kRun>(t, s, group); });
}

// The pairs s <= t whose highest differing bit is `group`: neighbouring groups, so that the decay
// from s to t is (after s, in its group) times (up to t, in its group). Group 0 is the diagonal.
__device__ inline Fragment neighbour_mask(int group) {
  return mask_where(
      [=](int t, int s) { return s <= t && (t ^ s) >= group && (t ^ s) < max(2 * group, 1); });
}

__device__ inline Accumulator exp(const Accumulator& x, float unit = 1.0f) {
  return accumulator_of([&](int i) { return ptx::exp2(x.at[i] * (unit * kLog2E)); });
}
__device__ inline Accumulator exp_of_negative(const Accumulator& x) { return exp(x, -1.0f); }

// For a matrix whose rows are all the same.
__device__ inline Accumulator exp_by_column(const Accumulator& x, float unit) {
  return exp(accumulator_of([&](int i) { return x.at[i & ~2]; }), unit);
}

// Groups of 1, 2, 4 and 8 tokens.
constexpr int kLevels = 4;

// Of two neighbouring groups, the later reads and the earlier writes.
__device__ inline bool reads(int token, int group) { return token & group; }

// Whether the decay of s lies between t and the edge that its group shares with the neighbour.
// kReaders is kUpTo if a token reads after its own decay, and otherwise kBefore.
template <Run kReaders>
__device__ inline bool lies_to_edge(int t, int s, int group) {
  return reads(t, group) ? in_run<kReaders>(t, s, group) : in_run<kAfter>(t, s, group);
}

template <Run kReaders, class Logs>
__device__ inline Accumulator decay_to_edge(const Logs& w, int group) {
  if (kReaders == kBefore && group == 1) return accumulator_of([](int) { return 1.0f; });
  return exp(
      w.sum_under(mask_where([=](int t, int s) { return lies_to_edge<kReaders>(t, s, group); })));
}

// What the rows of a result stand for; the columns are the other.
enum Rows { kTokenRows, kChannelRows };

// r where a token reads, and k where it writes.
template <Rows kRows>
__device__ inline Accumulator by_role(const Accumulator& r, const Accumulator& k, int group) {
  return accumulator_of([&](int i) {
    return reads(kRows == kTokenRows ? row_of(i) : column_of(i), group) ? r.at[i] : k.at[i];
  });
}

// Eight tokens of x above the same of y.
__device__ inline Fragment stack(const Fragment& x, const Fragment& y, int half) {
  return {{x.pair[half], y.pair[half], x.pair[half + 2], y.pair[half + 2]}};
}

// The backward pass of by_role, for [channel, token].
__device__ inline void add_by_role(Accumulator& r, Accumulator& k, const Accumulator& x,
                                   int group) {
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    if (reads(column_of(i), group)) {
      r.at[i] += x.at[i];
    } else {
      k.at[i] += x.at[i];
    }
  }
}

// The backward pass of the sums in decay_to_edge, as a right operand.
template <Run kReaders>
__device__ inline Fragment beyond_edge(int group) {
  return ones(mask_where([=](int t, int s) { return lies_to_edge<kReaders>(s, t, group); }));
}

// The log decays of a chunk's 16 tokens in a slice of 16 channels.
template <class W, Rows kRows>
class LogDecays {
 public:
  LogDecays() = default;

  template <class Logs>
  __device__ LogDecays(Logs& tile, int slice) {
    if constexpr (kIsFloat32<W>) {
      w_ = split(accumulator_of([&](int i) {
        return ptx::max_or_nan(tile.at(column_of(i), kFragmentSize * slice + row_of(i)),
                               kLowestLogDecay);
      }));
    } else {
      const Fragment raw = load_transposed<kRows == kTokenRows ? kRight : kLeft>(tile, slice);
      const uint32_t lowest = pack_pair<W>(kLowestLogDecay, kLowestLogDecay);
      w_.high = fragment_of([&](int i) {
        if (!kMayBeSteep<W>) return raw.pair[i];
        return kIsBFloat16<W> ? ptx::max_or_nan_bfloat16(raw.pair[i], lowest)
                              : ptx::max_or_nan_float16(raw.pair[i], lowest);
      });
    }
  }

  template <Run kRun>
  __device__ Accumulator sum(int group = kFragmentSize) const {
    return sum_under(run_mask<kRun>(group));
  }

  __device__ Accumulator total() const {
    return sum_under(mask_where([](int, int) { return true; }));
  }

  // For each token t, over the tokens s under mask[t, s].
  __device__ Accumulator sum_under(const Fragment& mask) const {
    Accumulator result{};
    using Part = std::conditional_t<kIsFloat32<W>, BFloat16, W>;
    const Fragment units = kMayBeSteep<W> ? ones<Part>(mask) : fragment_of([&](int i) {
      return mask.pair[i] & MildLogDecay::kPairOfUnits;
    });
    const auto add = [&](const Fragment& part) {
      kRows == kTokenRows ? add_product<Part>(result, units, part)
                          : add_product<Part>(result, part, units);
    };
    if constexpr (kIsFloat32<W>) add(w_.low);
    add(w_.high);
    return result;
  }

 private:
  SplitFragment w_;
};

// Each channel's decay over a whole chunk, in shared memory.
template <int N>
struct ChunkDecay {
  // The totals of a warp's slices. Every row of a total is the same, so the lanes of row j keep
  // the j-th.
  class Totals {
   public:
    __device__ void keep(int slice, const Accumulator& total) {
      if (slice == lane_index() / 4) own_ = total;
    }
    __device__ bool any_below(float limit) const {
      const float lowest = fminf(fminf(own_.at[0], own_.at[1]), fminf(own_.at[4], own_.at[5]));
      return __any_sync(kWholeWarp, lowest < limit);
    }
    __device__ void publish(ChunkDecay& decay, int first = 0, int count = kSlices<N>,
                            float unit = 1.0f) const {
      const int slice = first + lane_index() / 4;
      const Accumulator x = exp(own_, unit);
      if (slice < first + count) {
        reinterpret_cast<float2&>(decay.at[slice][column_of(0)]) = {x.at[0], x.at[1]};
        reinterpret_cast<float2&>(decay.at[slice][column_of(4)]) = {x.at[4], x.at[5]};
      }
    }

   private:
    Accumulator own_{};
  };

  // For a matrix whose columns, or rows, are a slice's channels.
  __device__ Accumulator by_column(int slice) const { return jax_rwkv::by_column(at[slice]); }
  __device__ PerRow by_row(int slice) const { return jax_rwkv::by_row(at[slice]); }

  alignas(16) float at[kSlices<N>][kFragmentSize];
};

}  // namespace jax_rwkv

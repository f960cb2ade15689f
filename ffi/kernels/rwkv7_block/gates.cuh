// The gates of one token, for a thread's kWidth channels of a head. `sum_over_head` adds up
// Channels over the threads that share the head.
#pragma once

#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {

constexpr float kStrongestLogDecay = -0.6065306597126334f, kSmallestSquaredNorm = 1e-24f;

// These, or the sums of their gradients, are in the order of the operands.
enum GateParameter { kW0, kA0, kV0, kKK, kKA, kRK, kGateParameters };

template <int kWidth>
struct Gates {
  using Values = Channels<kWidth>;
  using Parameters = Values[kGateParameters];

  // The projections that the decay and the keys are made from, or their gradients.
  struct Projections {
    Values r, k, decay, rate;
  };

  struct Cotangents {
    Values r, log_decay, k, a, b;
    float score;
  };

  template <class Sum>
  __device__ Gates(const Projections& x, const Parameters& p, bool real, Sum sum_over_head)
      : r(x.r),
        k(x.k),
        decay(sigmoid(p[kW0] + x.decay)),
        rate(sigmoid(p[kA0] + x.rate)),
        boost(1.0f + (rate - 1.0f) * p[kKA]),
        strongest(real ? kStrongestLogDecay : 0.0f) {
    const Values key = k * p[kKK];
    const float squared_norm = sum_over_head(key * key);
    is_tiny = squared_norm < kSmallestSquaredNorm;
    inverse_norm = rsqrtf(is_tiny ? kSmallestSquaredNorm : squared_norm);
    direction = key * inverse_norm;
  }

  __device__ Values log_decay() const { return strongest * decay; }
  __device__ Values key() const { return k * boost; }
  __device__ Values a() const { return -1.0f * direction; }
  __device__ Values b() const { return direction * rate; }
  __device__ Values score_terms(const Parameters& p) const { return r * key() * p[kRK]; }

  template <class Sum>
  __device__ Projections pull_back(const Cotangents& d, const Parameters& p, Parameters& sums,
                                   Sum sum_over_head) const {
    const Values scored = d.score * r, d_boosted = d.k + scored * p[kRK];
    const Values d_direction = d.b * rate - d.a, d_boost = d_boosted * k;
    const float along = sum_over_head(d_direction * direction);
    const Values d_key = inverse_norm * (d_direction - direction * (is_tiny ? 0.0f : along));
    const Values d_decay = d.log_decay * strongest * slope(decay);
    const Values d_rate = (d.b * direction + d_boost * p[kKA]) * slope(rate);
    sums[kW0] += d_decay, sums[kA0] += d_rate, sums[kKK] += d_key * k;
    sums[kKA] += d_boost * (rate - 1.0f), sums[kRK] += scored * key();
    return {d.r + d.score * key() * p[kRK], d_boosted * boost + d_key * p[kKK], d_decay, d_rate};
  }

  // Of a sigmoid, from its value.
  __device__ static Values slope(const Values& x) { return x - x * x; }

  Values r, k, decay, rate, boost, direction;
  float strongest, inverse_norm;
  bool is_tiny;
};

// A token's values, moved towards those of the first block.
template <int kWidth>
struct Blend {
  using Values = Channels<kWidth>;

  struct Gradients {
    Values v, v_first, blend;
  };

  __device__ Blend(const Values& v_first, const Values& blend, const Values& v0)
      : v_first(v_first), share(sigmoid(v0 + blend)) {}

  __device__ Values of(const Values& v) const { return v + (v_first - v) * share; }

  // It needs only the result, so v need not be kept.
  __device__ Gradients pull_back(const Values& d, const Values& blended, Values& d_v0) const {
    const Values d_first = d * share, d_blend = d_first * (v_first - blended);
    d_v0 += d_blend;
    return {d - d_first, d_first, d_blend};
  }

  Values v_first, share;
};

}  // namespace jax_rwkv::rwkv7_block

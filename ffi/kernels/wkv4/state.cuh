// One channel's state, and what a token does with it.
//
// Exponents are subtracted before a small term joins them. With m in the hundreds, m + w rounds a
// weak decay away; (m - new m) + w gives that rounding back to p and q.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/wkv4/launch.h"

namespace jax_rwkv::wkv4 {

__device__ inline float fast_exp(float x) { return ptx::exp2(x * kLog2E); }

struct State {
  __device__ static State empty() { return {0.0f, 0.0f, -1e38f}; }

  // `at` points to p, and the other parts follow `stride` apart.
  __device__ static State read(const float* at, int64_t stride) {
    return {at[0], at[stride], at[2 * stride]};
  }
  __device__ void write(float* at, int64_t stride) const {
    at[0] = p;
    at[stride] = q;
    at[2 * stride] = m;
  }

  float p, q, m;
};

// A state that has decayed by e^w, plus a later one. A token is the state (v, 1, k).
struct Merge {
  __device__ Merge(const State& old, float w, const State& later) {
    state.m = fmaxf(old.m + w, later.m);
    of_old = fast_exp((old.m - state.m) + w);
    of_later = fast_exp(later.m - state.m);
    state.p = of_old * old.p + of_later * later.p;
    state.q = of_old * old.q + of_later * later.q;
  }

  State state;
  float of_old, of_later;
};

// y = of_state p + of_token v.
struct Output {
  __device__ Output(const State& state, float u, float k, float v) {
    const float lead = (k - state.m) + u, lesser = fast_exp(-fabsf(lead));
    const float of_sums = lead > 0.0f ? lesser : 1.0f, own = lead > 0.0f ? 1.0f : lesser;
    const float scale = ptx::reciprocal(of_sums * state.q + own);
    of_state = of_sums * scale;
    of_token = own * scale;
    y = of_state * state.p + of_token * v;
  }

  float y, of_state, of_token;
};

}  // namespace jax_rwkv::wkv4

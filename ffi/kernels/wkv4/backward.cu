// The backward pass.
//
// The gradients of p and q obey a linear recurrence from the end, with the forward pass's own
// factors, so they need no exponent of their own. No output depends on m; only the final state's
// gradient does, and that part follows the maximum back to the key that set it.
//
// Work: each thread replays its chunk from the saved state and sums up what it sends back; the scan
//       gives it the gradient on exit; it goes back through the chunk.
// Cost: bound by arithmetic. It recomputes each token twice, as registers cannot hold the factors.
#include "kernels/wkv4/scan.cuh"

namespace jax_rwkv::wkv4 {
namespace {

// What a run of tokens does to the gradient: (p, q) + factor (p, q) on exit, and m times m on exit.
struct alignas(16) Flow {
  float p, q, m, factor;
};

// Zero times NaN must stay zero where a reset has cut the gradient off.
__device__ inline float times(float gradient, float x) {
  return gradient == 0.0f ? 0.0f : gradient * x;
}

__device__ inline Flow join(const Flow& later, const Flow& earlier) {
  return {earlier.p + times(earlier.factor, later.p), earlier.q + times(earlier.factor, later.q),
          times(earlier.m, later.m), earlier.factor * later.factor};
}

// The derivative of max(m + w, k) by m.
__device__ inline float share_of_old(float m, float w, float k) {
  return m + w > k ? 1.0f : m + w == k ? 0.5f : 0.0f;
}

// Two roundings of one exponent. A chunk of padding may hold a NaN state that nothing reads.
__device__ inline float gap(float m, float other) { return m == m ? m - other : 0.0f; }

struct Chunk {
  // Returns the chunk's flow. The scan of the forward pass left the state on exit at the exponent
  // `exit_m`, which may be a rounding away from the replay's.
  __device__ Flow replay(State state, float exit_m, float w, float u, ChunkFlags flags) {
    const float log_decay = flags.real() ? __popc(flags.real()) * w : 0.0f;
    Flow flow{0.0f, 0.0f, 1.0f, fast_exp(gap(state.m, exit_m) + log_decay)};
    float reach = 1.0f;
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      if (!(flags.real() >> t & 1)) continue;
      if (flags.resets() >> t & 1) state = State::empty();
      before[t] = state;
      const Merge merge(state, w, {v[t], 1.0f, k[t]});
      if (flags.first_document() >> t & 1) {
        const Output output(state, u, k[t], v[t]);
        const float sent = reach * dy[t] * output.of_state;
        flow.p += sent;
        flow.q -= sent * output.y;
        flow.m *= share_of_old(state.m, w, k[t]);
        reach *= merge.of_old;
      }
      state = merge.state;
    }
    if (flags.resets()) flow.m = flow.factor = 0.0f;
    exit_factor = fast_exp(gap(state.m, exit_m));
    return flow;
  }

  // k and v give way to their gradients.
  __device__ void go_back(Flow g, float w, float u, ChunkFlags flags, float& dw, float& du) {
    g.p *= exit_factor;
    g.q *= exit_factor;
#pragma unroll
    for (int t = kChunkTokens - 1; t >= 0; --t) {
      if (!(flags.real() >> t & 1)) continue;
      const State& state = before[t];
      const Merge merge(state, w, {v[t], 1.0f, k[t]});
      const Output output(state, u, k[t], v[t]);
      const float own = dy[t] * output.of_token, bonus = own * (v[t] - output.y);
      const float sent = dy[t] * output.of_state, old_m = g.m * share_of_old(state.m, w, k[t]);
      du += bonus;
      dw += merge.of_old * (g.p * state.p + g.q * state.q) + old_m;
      k[t] = bonus + merge.of_later * (g.p * v[t] + g.q) + (g.m - old_m);
      v[t] = own + merge.of_later * g.p;
      g = {merge.of_old * g.p + sent, merge.of_old * g.q - sent * output.y, old_m};
      if (flags.resets() >> t & 1) g = {};
    }
  }

  float k[kChunkTokens], v[kChunkTokens], dy[kChunkTokens];
  State before[kChunkTokens];
  float exit_factor;
};

// How a change of m shows through p e^m and q e^m.
__device__ inline float through_sums(const Flow& g, const State& state) {
  return times(g.p, state.p) + times(g.q, state.q);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const BackwardCall call, const int width) {
  const Inputs& in = call.inputs;
  const Place place(in, width);
  const float w = *place.at(in.w, 1), u = *place.at(in.u, 1);
  const auto saved = [&](int chunk) {
    return State::read(place.record(call.records, max(chunk, 0)), in.channels);
  };
  Flow carry{};
  if (call.d_final_state) {
    const State d = State::read(place.at(call.d_final_state, kStateParts), in.channels);
    carry = {d.p, d.q};
    carry.m = d.m - through_sums(carry, saved(place.chunks));
  }
  Quad sums{};  // dw and du.

  for (int chunk = place.chunks - 1 - place.position; chunk + place.position >= 0;
       chunk -= place.positions) {
    const ChunkFlags all_flags = place.flags(call.flags, chunk);
    const State entry = saved(chunk);
    const float exit_m = saved(chunk + 1).m;
    Chunk tokens;
    Flow own;
    with_flags(all_flags, [&](ChunkFlags flags) {
      place.load<T>(tokens.k, in.k, chunk, flags);
      place.load<T>(tokens.v, in.v, chunk, flags);
      place.load<T>(tokens.dy, call.dy, chunk, flags);
      place.prefetch<T>(in.k, chunk - place.positions);
      place.prefetch<T>(in.v, chunk - place.positions);
      place.prefetch<T>(call.dy, chunk - place.positions);
      own = tokens.replay(entry, exit_m, w, u, flags);
    });

    const Flow g = place.scan(own, carry, [](const Flow& x, const Flow& y) { return join(x, y); });

    with_flags(all_flags, [&](ChunkFlags flags) {
      float dw = 0.0f, du = 0.0f;
      tokens.go_back(g, w, u, flags, dw, du);
      sums.at[0] += dw;
      sums.at[1] += du;
      place.store<T>(call.dk, chunk, flags, tokens.k);
      place.store<T>(call.dv, chunk, flags, tokens.v);
    });
  }

  Quad total{};
  place.scan(sums, total, [](const Quad& x, const Quad& y) { return add_scaled(x, 1.0f, y); });
  if (place.position == 0 && place.exists) {
    *place.at(call.dw, 1) = total.at[0];
    *place.at(call.du, 1) = total.at[1];
    if (call.d_state) {
      State{carry.p, carry.q, carry.m + through_sums(carry, saved(0))}.write(
          place.at(call.d_state, kStateParts), in.channels);
    }
  }
}

}  // namespace

cudaError_t backward(const BackwardCall& call, cudaStream_t stream) {
  return with_type(call.inputs.dtype,
                   [&](auto t) { return launch_scan(backward_kernel<decltype(t)>, call, stream); });
}

}  // namespace jax_rwkv::wkv4

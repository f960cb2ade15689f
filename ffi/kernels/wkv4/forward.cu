// The forward pass, and one token.
//
// Work:     each thread sums up its chunk from an empty state; the scan gives it the true state on
//           entry; it goes through the chunk again for the outputs.
// Cost:     k and v are read once. Bound by memory and by the exponentials, about equally.
// Aliasing: the new state may equal the old, since barriers lie between a block's reads and writes.
#include "kernels/common/slots.cuh"
#include "kernels/wkv4/scan.cuh"

namespace jax_rwkv::wkv4 {
namespace {

// What a run of tokens does to a state.
struct alignas(16) Stretch {
  State added;
  float log_decay;  // -inf after a reset.
};

__device__ inline Stretch join(const Stretch& first, const Stretch& second) {
  if (second.log_decay == -INFINITY) return second;  // Even a NaN is forgotten.
  return {Merge(first.added, second.log_decay, second.added).state,
          first.log_decay + second.log_decay};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(const ForwardCall call, const int width) {
  const Inputs& in = call.inputs;
  const Place place(in, width);
  const float w = *place.at(in.w, 1), u = *place.at(in.u, 1);
  Stretch carry{call.state ? State::read(place.at(call.state, kStateParts), in.channels)
                           : State::empty()};

  for (int chunk = place.position; chunk - place.position < place.chunks;
       chunk += place.positions) {
    const ChunkFlags all_flags = place.flags(call.flags, chunk);
    float k[kChunkTokens], v[kChunkTokens];
    Stretch own{State::empty()};
    with_flags(all_flags, [&](ChunkFlags flags) {
      place.load<T>(k, in.k, chunk, flags);
      place.load<T>(v, in.v, chunk, flags);
      place.prefetch<T>(in.k, chunk + place.positions);
      place.prefetch<T>(in.v, chunk + place.positions);
#pragma unroll
      for (int t = 0; t < kChunkTokens; ++t) {
        if (flags.last_document() >> t & 1)
          own.added = Merge(own.added, w, {v[t], 1.0f, k[t]}).state;
      }
      own.log_decay = flags.resets() ? -INFINITY : flags.real() ? __popc(flags.real()) * w : 0.0f;
    });

    State state =
        place.scan(own, carry, [](const Stretch& x, const Stretch& y) { return join(x, y); }).added;
    if (call.records && place.exists && chunk < place.chunks) {
      state.write(place.record(call.records, chunk), in.channels);
    }

    with_flags(all_flags, [&](ChunkFlags flags) {
      float y[kChunkTokens] = {};
#pragma unroll
      for (int t = 0; t < kChunkTokens; ++t) {
        if (!(flags.real() >> t & 1)) continue;
        if (flags.resets() >> t & 1) state = State::empty();
        y[t] = Output(state, u, k[t], v[t]).y;
        state = Merge(state, w, {v[t], 1.0f, k[t]}).state;
      }
      place.store<T>(call.y, chunk, flags, y);
    });
  }
  if (place.position == 0 && place.exists) {
    carry.added.write(place.at(call.final_state, kStateParts), in.channels);
    if (call.records) carry.added.write(place.record(call.records, place.chunks), in.channels);
  }
}

constexpr int kStepThreads = 128;

template <class T>
__global__ void __launch_bounds__(kStepThreads) step_kernel(const StepCall call) {
  const Inputs& in = call.inputs;
  const int64_t index = int64_t{blockIdx.x} * kStepThreads + threadIdx.x;
  if (index >= in.batch * in.channels) return;
  const int element = index;
  const int64_t slot = slot_of(call.rows, element / in.channels);
  float y = 0.0f;
  if (slot != kIdle) {
    const int64_t at = slot * kStateParts * in.channels + element % in.channels;
    const State state =
        is_reset(call.rows, element) ? State::empty() : State::read(call.state + at, in.channels);
    const float k = to_float(static_cast<const T*>(in.k)[element]);
    const float v = to_float(static_cast<const T*>(in.v)[element]);
    y = Output(state, in.u[element], k, v).y;
    Merge(state, in.w[element], {v, 1.0f, k}).state.write(call.new_state + at, in.channels);
  }
  static_cast<T*>(call.y)[element] = from_float<T>(y);
}

}  // namespace

cudaError_t forward(const ForwardCall& call, cudaStream_t stream) {
  return with_type(call.inputs.dtype,
                   [&](auto t) { return launch_scan(forward_kernel<decltype(t)>, call, stream); });
}

cudaError_t step(const StepCall& call, cudaStream_t stream) {
  const dim3 grid((call.inputs.batch * call.inputs.channels + kStepThreads - 1) / kStepThreads);
  return with_type(call.inputs.dtype, [&](auto t) {
    return launch(step_kernel<decltype(t)>, grid, kStepThreads, 0, stream, call);
  });
}

}  // namespace jax_rwkv::wkv4

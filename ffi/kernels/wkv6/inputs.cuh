// The inputs of a WKV-5 or WKV-6 chunk, and the gradients that are sums over time.
#pragma once

#include "kernels/matrix_state/sequence.cuh"
#include "kernels/wkv6/launch.h"

namespace jax_rwkv::wkv6 {

template <class Slot, int N>
__device__ inline void fetch_inputs(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
  (inputs.constant_decay ? mover.timeless() : mover).fetch(slot.w, inputs.w);
  mover.fetch(slot.r, inputs.r);
  mover.fetch(slot.k, inputs.k);
  mover.fetch(slot.v, inputs.v);
}

// For a slot in which each input has given way to its gradient.
template <class Slot, int N>
__device__ inline void drain_gradients(const Gradients& gradients, Slot& slot,
                                       const ChunkMover<N>& mover) {
  if (!mover.exists) return;  // One branch for all, so that the loads overlap.
  if (gradients.w) mover.drain(gradients.w, slot.w);
  mover.drain(gradients.r, slot.r);
  mover.drain(gradients.k, slot.k);
  mover.drain(gradients.v, slot.v);
}

// Writes one of the `used` partial sums of a key, and zeroes its share of the unused ones.
template <int N>
__device__ inline void write_sums(const Gradients& gradients, int partial, int used, int key,
                                  float du, float dw) {
  float* sums = of_this_head(gradients.sums, gradients.partials * 2 * N);
  for (int at = partial; at < gradients.partials; at += used) {
    sums[2 * at * N + key] = at == partial ? du : 0.0f;
    sums[(2 * at + 1) * N + key] = at == partial ? dw : 0.0f;
  }
}

}  // namespace jax_rwkv::wkv6

// The six inputs of a chunk, as every sequence kernel holds them in shared memory.
#pragma once

#include "kernels/matrix_state/sequence.cuh"
#include "kernels/wkv7/launch.h"

namespace jax_rwkv::wkv7 {

// Something for each of r, a, b and k, the tensors whose channels are keys.
template <class Each>
struct Keyed {
  Each r, a, b, k;
};

// Visits the tiles of a chunk, each with its tensor.
template <class Slot, class Tensors, class Visit>
__device__ inline void for_inputs(Slot& slot, const Tensors& tensors, Visit visit) {
  visit(slot.w, tensors.w);
  visit(slot.keyed.r, tensors.r);
  visit(slot.keyed.a, tensors.a);
  visit(slot.keyed.b, tensors.b);
  visit(slot.keyed.k, tensors.k);
  visit(slot.v, tensors.v);
}

template <class Slot, int N>
__device__ inline void fetch_inputs(Slot& slot, const Inputs& inputs, const ChunkMover<N>& mover) {
  for_inputs(slot, inputs, [&](auto& tile, const void* tensor) { mover.fetch(tile, tensor); });
}

// For a slot in which each input has given way to its gradient.
template <class Slot, int N>
__device__ inline void drain_gradients(const Gradients& gradients, Slot& slot,
                                       const ChunkMover<N>& mover) {
  if (!mover.exists) return;  // One branch for all, so that the loads overlap.
  for_inputs(slot, gradients, [&](auto& tile, void* tensor) { mover.drain(tensor, tile); });
}

}  // namespace jax_rwkv::wkv7

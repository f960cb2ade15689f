// A head's state in the chunked kernels, where each warp holds 16 of its values or 16 of its keys.
#pragma once

#include "kernels/common/tiles.cuh"
#include "kernels/matrix_state/call.h"

namespace jax_rwkv {

template <int N>
constexpr int kSpanChunks = span_tokens(DType::kBFloat16, N) / kChunkTokens;

// The warp's rows of S^T, in float32: [value, key].
template <int N>
struct ValueRows {
  // Calls visit(element, key, value).
  template <class Visit>
  __device__ void for_elements(Visit visit) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
#pragma unroll
      for (int i = 0; i < kLaneElements; ++i) {
        visit(at[slice].at[i], kFragmentSize * slice + column_of(i),
              kFragmentSize * warp_index() + row_of(i));
      }
    }
  }

  // Null reads as zeros.
  __device__ void read(const float* state) {
    for_elements([&](float& x, int key, int value) { x = state ? state[key * N + value] : 0.0f; });
  }
  __device__ void write(float* state) {
    for_elements([&](float& x, int key, int value) { state[key * N + value] = x; });
  }

  Accumulator at[kSlices<N>];
};

// The warp's rows of S, rounded: [key, value].
template <int N>
struct KeyRows {
  __device__ KeyRows transposed() const {
    KeyRows rows;
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) rows.at[slice] = transpose(at[slice]);
    return rows;
  }

  Fragment at[kSlices<N>];
};

// A rounded state, as a record holds it.
template <int N>
struct SavedState {
  __device__ void write(const ValueRows<N>& state) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      at[warp_index()].write(slice, pack(state.at[slice]));
    }
  }

  // Each fragment is still to be transposed, which the caller does once the load has had time.
  __device__ KeyRows<N> read_transposed() const {
    KeyRows<N> rows;
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      const auto* words = reinterpret_cast<const uint32_t*>(at[slice].pieces[warp_index()]);
      rows.at[slice] = fragment_of([&](int i) { return words[32 * i + lane_index()]; });
    }
    return rows;
  }

  // From a copy in shared memory.
  __device__ KeyRows<N> load() {
    KeyRows<N> rows;
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      rows.at[slice] = load_transposed<kLeft>(at[slice], warp_index());
    }
    return rows;
  }

  // A warp fetches what it will load, so it needs no barrier.
  __device__ void fetch(const SavedState& from) {
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      ptx::copy_async(at[slice].pieces[0] + threadIdx.x, from.at[slice].pieces[0] + threadIdx.x,
                      true);
    }
  }

  FragmentStore<kSlices<N>> at[kSlices<N>];  // For each slice of values.
};

// Shared memory through which a state passes from the owners of values to the owners of keys. It
// holds 64 values at a time where all of a 128 x 128 matrix would not fit every card.
template <int N, int kHeldSlices = (kSlices<N> < 4 ? kSlices<N> : 4)>
struct Crossing {
  static constexpr int kFirstHeld = kSlices<N> - kHeldSlices;  // Of the slices that cross last.

  __device__ void send(const ValueRows<N>& state, int first_slice) {
    const int place = warp_index() - first_slice;
    if (kSlices<N> == kHeldSlices || (place >= 0 && place < kHeldSlices)) {
#pragma unroll
      for (int slice = 0; slice < kSlices<N>; ++slice)
        store(at[place], slice, pack(state.at[slice]));
    }
  }

  // The warp's keys, in a slice of values.
  __device__ Fragment receive(int slice) {
    return load_transposed<kLeft>(at[slice % kHeldSlices], warp_index());
  }

  FragmentStore<kSlices<N>> at[kHeldSlices];
};

}  // namespace jax_rwkv

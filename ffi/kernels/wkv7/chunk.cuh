// The data of the chunked kernels, in the notation of docs/kernels.md.
#pragma once

#include "kernels/matrix_state/decay.cuh"
#include "kernels/matrix_state/state_rows.cuh"
#include "kernels/wkv7/inputs.cuh"

namespace jax_rwkv::wkv7 {

// A tile whose slices are addressed plainly. Many are picked at run time here, and then Tile's
// short cut takes registers that head size 128 lacks.
template <class Element, int N>
struct Slices : Tile<Element, N> {
  __device__ uint4& half_row(int slice, int row, int half) {
    return this->piece(row, 2 * slice + half);
  }
};

// The four token-by-token matrices: a reader (r or a) at token t with a writer (b or k) at s <= t.
enum Pairing { kRB, kAB, kRK, kAK, kPairings };
using Pairings = FragmentStore<kPairings>;

// What `prepare` finds out about a chunk, beside rescaling its keyed tiles.
template <int N>
struct Prepared {
  Pairings pairings;  // Mrb, X = (I - Lab)^-1, Mrk and Lak.
  ChunkDecay<N> decay;
  ChunkFlags flags;
  bool steep[kSlices<N>];
};

template <class T>
__device__ inline Fragment as_operand(const Fragment& x) {
  return kIsBFloat16<T> ? x : pack(unpack<T>(x));
}

// U^T and Y^T, or Z^T and dV^T: [value, token].
struct Advanced {
  Fragment solved;
  Accumulator output;
};

// What the forward pass saves of a span.
template <int N>
struct Record {
  template <class Slot>
  __device__ void save(int c, Slot&, const Advanced& advanced) {
    u[c].write(warp_index(), advanced.solved);
  }

  SavedState<N> entry;
  FragmentStore<kSlices<N>> u[kSpanChunks<N>];  // U^T.
};
static_assert(sizeof(Record<32>) == 2 * Wkv7::record_elements(DType::kBFloat16, 32));
static_assert(sizeof(Record<64>) == 2 * Wkv7::record_elements(DType::kBFloat16, 64));
static_assert(sizeof(Record<128>) == 2 * Wkv7::record_elements(DType::kBFloat16, 128));

}  // namespace jax_rwkv::wkv7

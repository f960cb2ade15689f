// The data of the chunked kernels, in the notation of docs/kernels.md.
#pragma once

#include "kernels/wkv7/inputs.cuh"

namespace jax_rwkv::wkv7 {

// A block has a warp for each slice of 16 keys or values.
template <int N>
constexpr int kSlices = N / kFragmentSize;
template <int N>
constexpr int kThreads = 32 * kSlices<N>;
template <int N>
constexpr int kSpanChunks = span_tokens(DType::kBFloat16, N) / kChunkTokens;

// The four token-by-token matrices: a reader (r or a) at token t with a writer (b or k) at s <= t.
enum Pairing { kRB, kAB, kRK, kAK, kPairings };
using Pairings = FragmentStore<kPairings>;

// What `prepare` finds out about a chunk, beside rescaling its keyed tiles.
template <int N>
struct Prepared {
  Pairings pairings;  // Mrb, X = (I - Lab)^-1, Mrk and Lak.
  float decay[N];     // Over the whole chunk.
  ChunkFlags flags;
  bool steep;
};

// What the forward pass saves of a span.
template <int N>
struct Record {
  Fragment state[kSlices<N>][kSlices<N>][32];   // S^T on entry: [value slice][key slice][lane].
  FragmentStore<kSlices<N>> u[kSpanChunks<N>];  // U^T.
};
static_assert(sizeof(Record<64>) == 2 * record_elements(DType::kBFloat16, 64));
static_assert(sizeof(Record<128>) == 2 * record_elements(DType::kBFloat16, 128));

template <class T>
__device__ inline Fragment scaled(const Fragment& x, const Accumulator& factor) {
  return pack(unpack<T>(x) * factor);
}

}  // namespace jax_rwkv::wkv7

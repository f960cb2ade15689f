// The data of the delta rule's chunked kernels, in the notation of docs/kernels.md.
//
// R, A and B are each a tile times a factor for each token. The factors hold the norms, the scale
// and beta. With one decay for the head they hold that too, and the tiles are q and k as they came.
#pragma once

#include "kernels/common/flags.cuh"
#include "kernels/delta_rule/launch.h"
#include "kernels/matrix_state/decay.cuh"
#include "kernels/matrix_state/state_rows.cuh"

namespace jax_rwkv::delta_rule {

// Of a rule's type W for log decays; see launch.h.
template <class W>
constexpr bool kByChannel = kIsFloat32<W>;

using PerToken = float[kChunkTokens];

// X = (I - L)^-1 and M, each followed by its low bits.
enum Pairing { kInverse = 0, kScores = 2 };

// What the backward pass needs of `prepare`, and would be slow to find again.
struct Saved {
  FragmentStore<4> pairings;
  ChunkGates gates;
  PerToken q_norm, k_norm;  // The factors that normalise, and scale q.
  PerToken r, a, b;
  PerToken b_without_beta;
  float decay;   // Over the chunk, if the head has one.
  int delicate;  // Whether keys repeat, so that sums over tokens cancel and need the low bits.
  int unused[2];
};

// As ChunkDecay, for a decay that all channels share.
struct HeadDecay {
  __device__ Accumulator by_column(int) const {
    return accumulator_of([&](int) { return factor; });
  }
  __device__ PerRow by_row(int) const { return {{factor, factor}}; }

  float factor;
};

template <class W, int N>
struct Prepared {
  Saved saved;
  std::conditional_t<kByChannel<W>, ChunkDecay<N>, HeadDecay> decay;
  ChunkFlags flags;
};

// What a slot holds only if each channel has a decay of its own.
template <class W, int N>
struct ChannelTiles {};

template <int N>
struct ChannelTiles<float, N> {
  Tile<float, N> w;
  HalfTile<N> b;
};

// The tiles of R, A and B.
template <int N>
struct Keys {
  HalfTile<N>&r, &a, &b;
  HalfTile<2 * N>* b_low = nullptr;  // If B is rounded: in every other slice, where w was.
};

// E^T and Y^T, or Z^T twice: [value, token].
struct Advanced {
  Fragment solved;
  Accumulator output;
};

// A block of kThreads copies something in 16-byte pieces, with move(to, from).
template <int kThreads, class Whole, class Move>
__device__ inline void move_pieces(Whole& to, const Whole& from, Move move) {
  constexpr int kPieces = sizeof(Whole) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    if (const int piece = first + threadIdx.x; piece < kPieces) {
      move(reinterpret_cast<uint4*>(&to) + piece, reinterpret_cast<const uint4*>(&from) + piece);
    }
  }
}

// What the forward pass saves of a span.
template <int N>
struct Record {
  template <class Slot>
  __device__ void save(int c, Slot& slot, const Advanced& advanced) {
    chunks[c].errors.write(warp_index(), advanced.solved);
    move_pieces<2 * N>(chunks[c].saved, slot.prepared.saved,
                       [](uint4* to, const uint4* from) { *to = *from; });
  }

  SavedState<N> entry;
  struct {
    FragmentStore<kSlices<N>> errors;  // E^T.
    Saved saved;
  } chunks[kSpanChunks<N>];
};
static_assert(sizeof(Record<64>) == 2 * DeltaRule::record_elements(64));
static_assert(sizeof(Record<128>) == 2 * DeltaRule::record_elements(128));

}  // namespace jax_rwkv::delta_rule

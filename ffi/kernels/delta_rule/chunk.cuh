// The data of the delta rule's chunked kernels, in the notation of docs/kernels.md.
//
// R, A and B are each a tile times a factor for each token. The factors hold the norms and the
// scale. With one decay for the head they hold that too, and the tiles are q and k as they came.
#pragma once

#include "kernels/common/flags.cuh"
#include "kernels/delta_rule/launch.h"
#include "kernels/delta_rule/operands.cuh"
#include "kernels/matrix_state/decay.cuh"
#include "kernels/matrix_state/state_rows.cuh"

namespace jax_rwkv::delta_rule {

// Of a rule's type W for log decays; see launch.h.
template <class W>
constexpr bool kByChannel = kIsFloat32<W>;

using PerToken = float[kChunkTokens];

// C^T and M^T, each followed by its low part.
enum Pairing { kSolution = 0, kScores = 2 };

// What the backward pass needs of `prepare`, and would be slow to find again.
struct Saved {
  FragmentStore<4> pairings;
  PerToken beta, log_decay;  // The second only if the head has one.
  PerToken q_norm, k_norm;   // The factors that normalise, and scale q.
  PerToken r, a, b;
  float decay;       // Over the chunk, if the head has one.
  float key_square;  // The squared length of one of the keys.
  int precise;       // Whether rounding errors would grow, so that operands need their low parts.
  int unused[13];    // Up to whole lines of the cache.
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
  alignas(8) ChunkFlags flags;
  int precise;  // For `advance`. The backward pass has reasons of its own.
};

// What a slot holds only if each channel has a decay of its own.
template <class W, int N>
struct ChannelTiles {};

template <int N>
struct ChannelTiles<float, N> {
  Tile<float, N> w;
  HalfTile<N> b;
};

enum KeyRole { kOfA, kOfB };

// The tiles of R, A and B.
template <class T, class W, int N>
struct Keys {
  static constexpr bool kAreRounded = kByChannel<W> || !kIsBFloat16<T>;
  // A's and B's alternate slice by slice, so that each can take the place of its log decays.
  using LowParts = HalfTile<kByChannel<W> ? 2 * N : N>;

  template <Side kSide, bool kTransposed = false>
  __device__ Fragment low(KeyRole role, int slice) const {
    return load<kSide, kTransposed>(*low_parts, kByChannel<W> ? 2 * slice + role : slice);
  }

  HalfTile<N>&r, &a, &b;
  LowParts* low_parts;  // Filled if the chunk is precise and its tiles are rounded.
};

// Each is [value, token].
struct Advanced {
  Accumulator solved;  // E^T, or W^T.
  Accumulator output;  // Y^T, or dV^T.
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

template <int N>
using LowErrors = Fragment[kSlices<N>][32];  // [value slice][lane].

// What the forward pass saves of a span.
template <int N>
struct Record {
  template <class Slot>
  __device__ void save(int c, Slot& slot, const Advanced& advanced) {
    chunks[c].errors.write(warp_index(), pack(advanced.solved));
    move_pieces<2 * N>(chunks[c].saved, slot.prepared.saved,
                       [](uint4* to, const uint4* from) { *to = *from; });
    if (slot.prepared.saved.precise) {
      low_errors[c][warp_index()][lane_index()] = split(advanced.solved).low;
    }
  }

  SavedState<N> entry;
  struct {
    FragmentStore<kSlices<N>> errors;  // E^T.
    Saved saved;
  } chunks[kSpanChunks<N>];
  LowErrors<N> low_errors[kSpanChunks<N>];  // Of the precise chunks only.
};
static_assert(sizeof(Record<64>) == 2 * DeltaRule::record_elements(64));
static_assert(sizeof(Record<128>) == 2 * DeltaRule::record_elements(128));

}  // namespace jax_rwkv::delta_rule

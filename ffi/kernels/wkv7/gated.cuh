// WKV-7 straight from a time mix's projections: each thread puts the pieces that it has fetched
// through RWKV-7's gates. So the decay, the keys and their gradients never reach global memory.
#pragma once

#include "kernels/matrix_state/segments.cuh"
#include "kernels/rwkv7_block/gates.cuh"
#include "kernels/wkv7/sweep.cuh"

namespace jax_rwkv::wkv7::gated {

constexpr int N = Wkv7::kGatedHeadSize, kWidth = kWidest<BFloat16>;

using Mover = ChunkMover<N>;
using Piece = Packed<BFloat16, kWidth>;
using Values = rwkv7_block::Channels<kWidth>;
using Gates = rwkv7_block::Gates<kWidth>;
using Blend = rwkv7_block::Blend<kWidth>;
using SumOverHead = rwkv7_block::SumOverHead<Mover::kRowThreads>;
using rwkv7_block::kGateParameters;
using rwkv7_block::kV0;
static_assert(kGateParameters == Wkv7::kGateParameters);

// A block has two groups of warps: the walkers, who hold the state, and the porters.
constexpr int kChunks = kSpanChunks<N>, kGroupThreads = 2 * N;
enum Barrier { kWalkers = 1, kPorters };

__device__ inline int porter_index() { return threadIdx.x - kGroupThreads; }

// The groups meet from different branches. With one barrier, compute-sanitizer reports the first
// few reads after it as races.
__device__ inline void hand_over() {
  __syncthreads();
  __syncthreads();
}

__device__ inline Mover porter_mover(const HeadSequence<N>& sequence, int chunk, ChunkFlags flags) {
  return sequence.mover(chunk, flags, porter_index() / Mover::kRowThreads);
}

__device__ inline int own_piece() { return threadIdx.x % Mover::kRowThreads; }

template <class Element>
__device__ inline Piece& piece_of(Tile<Element, N>& tile, const Mover& mover) {
  return reinterpret_cast<Piece&>(tile.piece(mover.row, own_piece()));
}

__device__ inline uint4* piece_in(const void* tensor, const Mover& mover) {
  return mover.piece_in<BFloat16>(tensor, own_piece());
}

template <class T = BFloat16>
__device__ inline Piece rounded(const Values& x) {
  const auto packed = Packed<T, kWidth>::of([&](int i) { return x.at[i]; });
  return reinterpret_cast<const Piece&>(packed);
}

__device__ inline void write(void* tensor, const Mover& mover, const Piece& x) {
  if (mover.exists) __stcs(piece_in(tensor, mover), reinterpret_cast<const uint4&>(x));
}

// From a head's [parameters, N].
__device__ inline void load_parameters(Gates::Parameters& p, const float* head) {
#pragma unroll
  for (int i = 0; i < kGateParameters; ++i) {
    p[i] = Packed<float, kWidth>::load(head + i * N + own_piece() * kWidth);
  }
}

// The rate waits in the tile of b.
template <class Slot>
__device__ inline void fetch_projections(Slot& slot, const Inputs& inputs, const Mover& mover) {
  mover.fetch(slot.w, inputs.w);
  mover.fetch(slot.keyed.r, inputs.r);
  mover.fetch(slot.keyed.k, inputs.k);
  mover.fetch(slot.keyed.b, inputs.rate);
  mover.fetch(slot.v, inputs.v);
}

template <class Slot>
__device__ inline Gates make_keys(Slot& slot, const Gates::Parameters& p, const Mover& mover) {
  Piece &w = piece_of(slot.w, mover), &k = piece_of(slot.keyed.k, mover);
  Piece& b = piece_of(slot.keyed.b, mover);
  const Gates gates({Piece(piece_of(slot.keyed.r, mover)), Piece(k), Piece(w), Piece(b)}, p,
                    mover.real, SumOverHead{});
  w = rounded<Float16>(gates.decay * (gates.strongest * MildLogDecay::kScale));
  k = rounded(gates.key());
  piece_of(slot.keyed.a, mover) = rounded(gates.a());
  b = rounded(gates.b());
  return gates;
}

// A pass has one block on each multiprocessor, but the summaries have room for two.
template <Direction kDirection>
int count_segments(const Sequences& all, const Device& device) {
  const bool leaves_half_idle = 2 * all.batch * all.heads <= device.multiprocessors;
  return leaves_half_idle ? jax_rwkv::count_segments<kDirection>(all, 2 * device.multiprocessors)
                          : 1;
}

// The rule of a sweep. The first block's values wait in the tile of a.
struct Sweep : wkv7::Sweep<BFloat16, MildLogDecay, N> {
  struct Slot {
    Keyed<Slices<uint16_t, N>> keyed;
    Slices<uint16_t, N> v;
    union {
      Slices<MildLogDecay, N> w;
      Prepared<N> prepared;
      Slices<uint16_t, N> w_and_blend[2];
    };
  };

  __device__ static void fetch(Slot& slot, const Inputs& inputs, const Mover& mover) {
    fetch_projections(slot, inputs, mover);
    if (!inputs.v_first) return;
    mover.fetch(slot.keyed.a, inputs.v_first);
    mover.fetch(slot.w_and_blend[1], inputs.blend);
  }

  __device__ static Gates gate(Slot& slot, const Inputs& inputs, const Gates::Parameters& p,
                               const Mover& mover) {
    if (inputs.v_first) {
      Piece& v = piece_of(slot.v, mover);
      const Blend blend(Piece(piece_of(slot.keyed.a, mover)),
                        Piece(piece_of(slot.w_and_blend[1], mover)), p[kV0]);
      v = rounded(blend.of(Piece(v)));
    }
    return make_keys(slot, p, mover);
  }

  template <class ForBatch>
  __device__ static void gate(const Inputs& inputs, ForBatch for_batch) {
    Gates::Parameters p;
    load_parameters(p, of_this_head(inputs.u, kGateParameters * N));
    for_batch([&](Slot& slot, const Mover& mover) { gate(slot, inputs, p, mover); });
  }
};

}  // namespace jax_rwkv::wkv7::gated

namespace jax_rwkv {

template <>
inline constexpr bool kHasGates<wkv7::gated::Sweep> = true;

}  // namespace jax_rwkv

// The part of a chunk that does not depend on the state. One warp does it alone.
#pragma once

#include "kernels/wkv7/chunk.cuh"

namespace jax_rwkv::wkv7 {

template <class Each>
struct PerPairing {
  Each at[kPairings];
};

__device__ inline void add_pairings(PerPairing<Accumulator>& sums, const Keyed<Fragment>& x) {
  add_product(sums.at[kAB], x.a, x.b);
  add_product(sums.at[kAK], x.a, x.k);
  add_product(sums.at[kRB], x.r, x.b);
  add_product(sums.at[kRK], x.r, x.k);
}

// r reads the state after its own token's write, and a before it.
__device__ inline Fragment causal_mask(int pairing) {
  return select(pairing == kRB || pairing == kRK, run_mask<kUpTo>(), run_mask<kBefore>());
}

template <bool kTransposed, int N>
__device__ inline Keyed<Fragment> load_keyed(Keyed<HalfTile<N>>& tiles, int slice) {
  return {load<kLeft, kTransposed>(tiles.r, slice), load<kLeft, kTransposed>(tiles.a, slice),
          load<kLeft, kTransposed>(tiles.b, slice), load<kLeft, kTransposed>(tiles.k, slice)};
}

template <int N>
__device__ inline void store_keyed(Keyed<HalfTile<N>>& tiles, int slice, const Keyed<Fragment>& x) {
  store(tiles.r, slice, x.r);
  store(tiles.a, slice, x.a);
  store(tiles.b, slice, x.b);
  store(tiles.k, slice, x.k);
}

// The decay from a group's start to each reader, and from each writer to the group's end.
struct GroupDecays {
  template <class Logs>
  __device__ GroupDecays(const Logs& w, int group)
      : r(exp(w.template sum<kUpTo>(group))),
        a(exp(w.template sum<kBefore>(group))),
        writers(exp(w.template sum<kAfter>(group))) {}

  template <class T>
  __device__ Keyed<Fragment> applied_to(const Keyed<Fragment>& raw) const {
    return {scaled<T>(raw.r, r), scaled<T>(raw.a, a), scaled<T>(raw.b, writers),
            scaled<T>(raw.k, writers)};
  }

  Accumulator r, a, writers;
};

// Rescales the tiles and pairs all tokens at once, dividing the writers by their decay so far.
template <class T, class W, int N>
__device__ inline PerPairing<Fragment> pair_mild_chunk(Keyed<HalfTile<N>>& tiles,
                                                       Tile<W, N>& logs) {
  PerPairing<Accumulator> sums{};
  LogDecays<W, kTokenRows> next_w(logs, 0);
  Keyed<Fragment> next_raw = load_keyed<false>(tiles, 0);
#pragma unroll 4
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const LogDecays<W, kTokenRows> w = next_w;
    const Keyed<Fragment> raw = next_raw;
    if (slice + 1 < kSlices<N>) {  // The compiler will not move a load above the stores below.
      next_w = {logs, slice + 1};
      next_raw = load_keyed<false>(tiles, slice + 1);
    }
    const Accumulator so_far = w.template sum<kUpTo>();
    const Fragment r = scaled<T>(raw.r, exp(so_far));
    const Fragment a = scaled<T>(raw.a, exp(w.template sum<kBefore>()));
    const Accumulator growth = exp_of_negative(so_far);
    const Accumulator b = unpack<T>(raw.b) * growth, k = unpack<T>(raw.k) * growth;
    add_pairings(sums, {r, a, pack(b), pack(k)});
    const Accumulator decay = exp(w.total());
    store_keyed(tiles, slice, {r, a, pack(b * decay), pack(k * decay)});
  }
  return {{pack(sums.at[0]), pack(sums.at[1]), pack(sums.at[2]), pack(sums.at[3])}};
}

// The same for any decay: pairs neighbouring groups of tokens, so that no factor exceeds 1.
template <class T, class W, int N>
__device__ inline PerPairing<Fragment> pair_steep_chunk(Keyed<HalfTile<N>>& tiles,
                                                        Tile<W, N>& logs) {
  const auto rescaled = [&](int slice, int group) {
    const GroupDecays decays(LogDecays<W, kTokenRows>(logs, slice), group);
    return decays.applied_to<T>(load_keyed<false>(tiles, slice));
  };
  PerPairing<Fragment> result{};
#pragma unroll 1
  for (int group = 0; group < kChunkTokens; group = next_group(group)) {
    PerPairing<Accumulator> sums{};
#pragma unroll 1
    for (int slice = 0; slice < kSlices<N>; ++slice) add_pairings(sums, rescaled(slice, group));
#pragma unroll
    for (int i = 0; i < kPairings; ++i) {
      result.at[i] = result.at[i] | (pack(sums.at[i]) & neighbour_mask(group));
    }
  }
#pragma unroll 1
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    const Keyed<Fragment> x = rescaled(slice, kChunkTokens);
    __syncwarp();
    store_keyed(tiles, slice, x);
  }
  return result;
}

// (I - lower)^-1, by doubling the inverted diagonal blocks. Repeated squaring would be shorter, but
// is unstable on a run of equal keys.
__device__ inline Fragment invert(const Fragment& lower) {
  Fragment x = ones(neighbour_mask(0)) | (lower & neighbour_mask(1));
#pragma unroll
  for (int group = 2; group < kChunkTokens; group *= 2) {
    const Fragment mask = neighbour_mask(group);
    x = x | (pack(product(x, pack(product(transpose(x), lower & mask)))) & mask);
  }
  return x;
}

// Turns r, a, b and k into R, A, B and K, in place. `prepared` may share memory with `logs`.
template <class T, class W, int N>
__device__ inline void prepare(Keyed<HalfTile<N>>& tiles, Tile<W, N>& logs, ChunkFlags flags,
                               Prepared<N>& prepared) {
  typename ChunkDecay<N>::Totals totals;
#pragma unroll
  for (int slice = 0; slice < kSlices<N>; ++slice) {
    totals.keep(slice, LogDecays<W, kTokenRows>(logs, slice).total());
  }
  const bool steep = totals.any_below(kSteepLogDecay * __popc(flags.real()));
  PerPairing<Fragment> pairings =
      steep ? pair_steep_chunk<T>(tiles, logs) : pair_mild_chunk<T>(tiles, logs);
  if (flags.resets()) {
    for (Fragment& pairing : pairings.at) pairing = pairing & flags.same_document();
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPairings; ++i) {
    const Fragment masked = pairings.at[i] & causal_mask(i);
    store(prepared.pairings, i, i == kAB ? invert(masked) : masked);
  }
  totals.publish(prepared.decay);
  if (lane_index() == 0) {
    prepared.flags = flags;
    prepared.steep = steep;
  }
}

}  // namespace jax_rwkv::wkv7

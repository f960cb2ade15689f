// The part of a chunk that does not depend on the state. One warp does it alone, or a team of
// warps that each take a few slices.
#pragma once

#include "kernels/matrix_state/inverse.cuh"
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
__device__ inline Keyed<Fragment> load_keyed(Keyed<Slices<uint16_t, N>>& tiles, int slice) {
  return {load<kLeft, kTransposed>(tiles.r, slice), load<kLeft, kTransposed>(tiles.a, slice),
          load<kLeft, kTransposed>(tiles.b, slice), load<kLeft, kTransposed>(tiles.k, slice)};
}

template <int N>
__device__ inline void store_keyed(Keyed<Slices<uint16_t, N>>& tiles, int slice,
                                   const Keyed<Fragment>& x) {
  store(tiles.r, slice, x.r);
  store(tiles.a, slice, x.a);
  store(tiles.b, slice, x.b);
  store(tiles.k, slice, x.k);
}

// Rescales the tiles and pairs all tokens at once, dividing the writers by their decay so far.
template <class T, int kCount, class W, int N>
__device__ inline PerPairing<Fragment> pair_mild_chunk(
    Keyed<Slices<uint16_t, N>>& tiles, const LogDecays<W, kTokenRows> (&logs)[kCount], int first) {
  PerPairing<Accumulator> sums{};
  Keyed<Fragment> next_raw = load_keyed<false>(tiles, first);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int slice = first + i;
    const LogDecays<W, kTokenRows>& w = logs[i];
    const Keyed<Fragment> raw = next_raw;
    // The compiler will not move a load above the stores below.
    if (i + 1 < kCount) next_raw = load_keyed<false>(tiles, slice + 1);
    const Accumulator so_far = w.template sum<kUpTo>();
    const Fragment r = scaled<T>(raw.r, exp(so_far, kLogUnit<W>));
    const Fragment a = scaled<T>(raw.a, exp(w.template sum<kBefore>(), kLogUnit<W>));
    const Accumulator growth = exp(so_far, -kLogUnit<W>);
    const Accumulator b = unpack<T>(raw.b) * growth, k = unpack<T>(raw.k) * growth;
    add_pairings(sums, {r, a, pack(b), pack(k)});
    const Accumulator decay = exp_by_column(w.total(), kLogUnit<W>);
    store_keyed(tiles, slice, {r, a, pack(b * decay), pack(k * decay)});
  }
  return {{pack(sums.at[0]), pack(sums.at[1]), pack(sums.at[2]), pack(sums.at[3])}};
}

// The same for any decay: pairs neighbouring groups of tokens, so that no factor exceeds 1. Within
// a level a token reads or writes, so r and b share a matrix, as do a and k. A product of eight
// tokens of both holds a quarter of each pairing.
template <class T, int kCount, class W, int N>
__device__ inline PerPairing<Fragment> pair_steep_chunk(Keyed<Slices<uint16_t, N>>& tiles,
                                                        Slices<W, N>& logs, int first) {
  Accumulator own_b{}, own_k{}, within[kLevels - 1][2]{}, across{};
#pragma unroll 1
  for (int slice = first; slice < first + kCount; ++slice) {
    const LogDecays<W, kTokenRows> w(logs, slice);
    const Keyed<Fragment> raw = load_keyed<false>(tiles, slice);
    add_product<T>(own_b, raw.r, raw.b);
    add_product<T>(own_k, raw.r, raw.k);
    // After its own token's decay, r reads the old state as a does.
    const Accumulator r = unpack<T>(raw.r) * exp(w.template sum<kUpTo>(1));
    const Accumulator a = unpack<T>(raw.a), b = unpack<T>(raw.b), k = unpack<T>(raw.k);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Accumulator decay = decay_to_edge<kBefore>(w, 1 << level);
      const Fragment rb = pack(by_role<kTokenRows>(r, b, 1 << level) * decay);
      const Fragment ak = pack(by_role<kTokenRows>(a, k, 1 << level) * decay);
      const Fragment early = stack(rb, ak, 0), late = stack(rb, ak, 1);
      if (level == kLevels - 1) {
        add_product(across, late, early);
      } else {
        add_product(within[level][0], early, early);
        add_product(within[level][1], late, late);
      }
    }
    const Accumulator entering = exp(w.template sum<kBefore>());
    const Accumulator leaving = exp(w.template sum<kAfter>());
    __syncwarp();
    store_keyed(tiles, slice,
                {pack(r * entering), pack(a * entering), pack(b * leaving), pack(k * leaving)});
  }
  PerPairing<Fragment> result{};
  result.at[kRB] = pack(own_b) & neighbour_mask(0);
  result.at[kRK] = pack(own_k) & neighbour_mask(0);
#pragma unroll
  for (int i = 0; i < kPairings; ++i) {
    result.at[i].pair[1] = pack(across).pair[i];
#pragma unroll
    for (int level = 0; level < kLevels - 1; ++level) {
      const uint32_t mask = neighbour_mask(1 << level).pair[0];
      result.at[i].pair[0] |= pack(within[level][0]).pair[i] & mask;
      result.at[i].pair[3] |= pack(within[level][1]).pair[i] & mask;
    }
  }
  return result;
}

// Where four warps that prepare a chunk add up its pairings.
struct TeamParts {
  Fragment at[kPairings][kPairings][32];  // [member][pairing][lane].
};

// The kMembers warps that prepare a chunk each end with the sums of some pairings, in front. Of a
// block's warps, the first kTeams are each in another team.
template <int kMembers, int kTeams>
__device__ inline void add_up(PerPairing<Fragment>& own, Pairings& results, TeamParts* parts) {
  const int member = warp_index() / kTeams;
  const auto sync = [] { ptx::sync_group(1 + warp_index() % kTeams, 32 * kMembers); };
  if constexpr (kMembers == 2) {
    // Each leaves its part of the other's pairings where their results will be.
    const auto place = [&](int of_member, int i) -> Fragment& {
      return reinterpret_cast<Fragment&>(results.pieces[2 * of_member + i][lane_index()]);
    };
    sync();  // Until then, the log decays may be there.
#pragma unroll
    for (int i = 0; i < 2; ++i) place(1 - member, i) = select(member, own.at[i], own.at[2 + i]);
    sync();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Fragment kept = select(member, own.at[2 + i], own.at[i]), given = place(member, i);
      own.at[i] = pack(unpack(kept) + unpack(given));
    }
  } else if constexpr (kMembers == kPairings) {
#pragma unroll
    for (int i = 0; i < kPairings; ++i) parts->at[member][i][lane_index()] = own.at[i];
    sync();
    Accumulator sum{};
    for (auto& part : parts->at) sum = sum + unpack(Fragment(part[member][lane_index()]));
    own.at[0] = pack(sum);
  }
}

// Turns r, a, b and k into R, A, B and K, in place. With fewer than four members, `logs` and
// `prepared` may share memory, and no `parts` are needed.
template <class T, int kMembers = 1, class W, int N>
__device__ inline void prepare(Keyed<Slices<uint16_t, N>>& tiles, ChunkFlags flags,
                               Slices<W, N>& logs, Prepared<N>& prepared,
                               TeamParts* parts = nullptr) {
  constexpr int kCount = kSlices<N> / kMembers, kOwn = kPairings / kMembers;
  const int member = kMembers > 1 ? warp_index() / kCount : 0, first = member * kCount;
  typename ChunkDecay<N>::Totals totals;
  LogDecays<W, kTokenRows> w[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    w[i] = {logs, first + i};
    totals.keep(i, w[i].total());
  }
  const bool steep = kMayBeSteep<W> && totals.any_below(kSteepLogDecay * __popc(flags.real()));
  PerPairing<Fragment> pairings =
      steep ? pair_steep_chunk<T, kCount>(tiles, logs, first) : pair_mild_chunk<T>(tiles, w, first);
  add_up<kMembers, kCount>(pairings, prepared.pairings, parts);
  if (flags.resets()) {
    for (Fragment& pairing : pairings.at) pairing = pairing & flags.same_document();
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int which = member * kOwn + i;
    const Fragment masked = pairings.at[i] & causal_mask(which);
    store(prepared.pairings, which, which == kAB ? invert(masked) : masked);
  }
  totals.publish(prepared.decay, first, kCount, kLogUnit<W>);
  if (lane_index() < kCount) prepared.steep[first + lane_index()] = steep;
  if (lane_index() == 0 && member == 0) prepared.flags = flags;
}

}  // namespace jax_rwkv::wkv7

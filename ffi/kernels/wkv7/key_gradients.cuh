// The gradients of r, a, b, k and the log decay, for one warp's 16 keys. Keys do not interact here.
// All matrices are [key, token].
#pragma once

#include "kernels/wkv7/prepare.cuh"

namespace jax_rwkv::wkv7 {

// What passes through the states at the chunk's two ends.
struct BoundaryTerms {
  Keyed<Accumulator> d;  // S dY^T, S Z^T, G U^T and G V^T: the gradients of R, A, B and K so far.
  Accumulator through;   // G S^T, of which only the diagonal counts.
};

struct KeyGradients {
  Keyed<Accumulator> d;
  Accumulator dw;
};

__device__ inline void cut_at_documents(BoundaryTerms& terms, ChunkFlags flags) {
  Keyed<Accumulator>& d = terms.d;
  d = {keep_columns(d.r, flags.first_document()), keep_columns(d.a, flags.first_document()),
       keep_columns(d.b, flags.last_document()), keep_columns(d.k, flags.last_document())};
  if (flags.resets()) {
    // The sums over tokens would carry a NaN state into the next document's gradients.
    d.r = keep_finite(d.r);
    d.a = keep_finite(d.a);
    terms.through = {};
  }
}

// For x[channel, token], adds to each token t the sum of x over the tokens s under mask[t, s].
__device__ inline void add_run_sums(Accumulator& sum, const Accumulator& x, const Fragment& mask) {
  const SplitFragment parts = split(x);
  add_product(sum, parts.low, ones(mask));
  add_product(sum, parts.high, ones(mask));
}

// The backward pass of add_pairings. `d_pairing(which, transposed)` gives a pairing's gradient.
template <class PairingGradient>
__device__ inline void add_pairing_terms(Keyed<Accumulator>& d, const Keyed<Fragment>& x,
                                         PairingGradient d_pairing) {
  const std::false_type plain;
  const std::true_type transposed;
  add_product(d.r, x.b, d_pairing(kRB, plain));
  add_product(d.a, x.b, d_pairing(kAB, plain));
  add_product(d.b, x.r, d_pairing(kRB, transposed));
  add_product(d.k, x.r, d_pairing(kRK, transposed));
  add_product(d.r, x.k, d_pairing(kRK, plain));
  add_product(d.a, x.k, d_pairing(kAK, plain));
  add_product(d.b, x.a, d_pairing(kAB, transposed));
  add_product(d.k, x.a, d_pairing(kAK, transposed));
}

// R B^T is the pairing times the chunk's decay, so the boundary terms are brought to that scale.
// The log decay's gradient is a running sum in which pairs enter at their reader and leave at their
// writer. Both ends use the same rounded operands, so they cancel to float32 accuracy.
template <class W>
__device__ inline KeyGradients mild_gradients(const BoundaryTerms& terms, const Keyed<Fragment>& x,
                                              const LogDecays<W, kChannelRows>& w,
                                              Pairings& d_pairings, const PerRow& decay,
                                              ChunkFlags flags) {
  const PerRow growth{{ptx::reciprocal(decay.at[0]), ptx::reciprocal(decay.at[1])}};
  const Accumulator b = unpack(x.b), k = unpack(x.k);
  Accumulator dw = row_sums(b * terms.d.b + k * terms.d.k + diagonal(terms.through) * decay);
  Fragment later = run_mask<kFrom>();
  if (flags.resets()) {
    dw = keep_columns(dw, flags.last_document());
    later = later & flags.same_document();
  }

  Keyed<Accumulator> d{terms.d.r * decay, terms.d.a * decay, terms.d.b * decay, terms.d.k * decay};
  add_pairing_terms(d, x, [&](Pairing which, auto transposed) {
    return load<kRight, decltype(transposed)::value>(d_pairings, which);
  });
  const Accumulator read_by_a = unpack(x.a) * d.a;
  Accumulator running = Accumulator{} - read_by_a;
  add_run_sums(running, read_by_a + unpack(x.r) * d.r - b * d.b - k * d.k, later);

  const auto undo = [](const Accumulator& sum) { return exp(sum, -kLogUnit<W>); };
  const Accumulator for_writers = undo(w.template sum<kUpTo>());
  return {{d.r * undo(w.template sum<kAfter>()), d.a * undo(w.template sum<kFrom>()),
           d.b * for_writers, d.k * for_writers},
          dw + running * growth};
}

// The backward pass of pair_steep_chunk. Nothing cancels, so a tiny gradient is accurate too.
template <class T, class W>
__device__ inline KeyGradients steep_gradients(const BoundaryTerms& terms,
                                               const Keyed<Fragment>& raw,
                                               const LogDecays<W, kChannelRows>& w,
                                               Pairings& d_pairings, const PerRow& decay) {
  const Accumulator own_decay = exp(w.template sum<kUpTo>(1));
  const Accumulator r = unpack<T>(raw.r) * own_decay;
  const Accumulator a = unpack<T>(raw.a), b = unpack<T>(raw.b), k = unpack<T>(raw.k);
  const Accumulator entering = exp(w.template sum<kBefore>());
  const Accumulator leaving = exp(w.template sum<kAfter>());
  Keyed<Accumulator> d{terms.d.r * entering, terms.d.a * entering, terms.d.b * leaving,
                       terms.d.k * leaving};
  Accumulator dw = row_sums(diagonal(terms.through) * decay);
  add_product(dw, pack(r * d.r + a * d.a), ones(run_mask<kAfter>()));
  add_product(dw, pack(b * d.b + k * d.k), ones(run_mask<kBefore>()));

  // A reader's terms lie below the diagonal, and a writer's above.
  const auto both = [&](Pairing below, Pairing above) {
    return load<kRight>(d_pairings, below) | load_transposed<kRight>(d_pairings, above);
  };
  // Unrolled, its masks would take registers from the mild path.
#pragma unroll 1
  for (int group = 1; group < kChunkTokens; group *= 2) {
    const Fragment neighbours =
        mask_where([=](int t, int s) { return ((t ^ s) & -group) == group; });
    const Accumulator to_edge = decay_to_edge<kBefore>(w, group);
    const Accumulator rb = by_role<kChannelRows>(r, b, group) * to_edge;
    const Accumulator ak = by_role<kChannelRows>(a, k, group) * to_edge;
    Accumulator d_rb = product(pack(rb), both(kRB, kRB) & neighbours);
    Accumulator d_ak = product(pack(rb), both(kAB, kRK) & neighbours);
    add_product(d_rb, pack(ak), both(kRK, kAB) & neighbours);
    add_product(d_ak, pack(ak), both(kAK, kAK) & neighbours);
    add_by_role(d.r, d.b, d_rb * to_edge, group);
    add_by_role(d.a, d.k, d_ak * to_edge, group);
    if (group > 1) add_product(dw, pack(rb * d_rb + ak * d_ak), beyond_edge<kBefore>(group));
  }

  dw = dw + r * d.r;
  d.r = d.r * own_decay;
  const Fragment own_b = load<kRight>(d_pairings, kRB) & neighbour_mask(0);
  const Fragment own_k = load<kRight>(d_pairings, kRK) & neighbour_mask(0);
  add_product(d.r, as_operand<T>(raw.b), own_b);
  add_product(d.r, as_operand<T>(raw.k), own_k);
  add_product(d.b, as_operand<T>(raw.r), own_b);
  add_product(d.k, as_operand<T>(raw.r), own_k);
  return {d, dw};
}

}  // namespace jax_rwkv::wkv7

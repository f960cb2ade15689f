// The delta rule as the rule of the backward pass; see matrix_state/backward.cuh.
#include "kernels/common/vectors.cuh"
#include "kernels/delta_rule/key_gradients.cuh"
#include "kernels/delta_rule/sweep.cuh"
#include "kernels/matrix_state/backward.cuh"

namespace jax_rwkv::delta_rule {
namespace {

// Adds up x over the threads that move one token. With kStride 2, even and odd ones stay apart.
template <int N, int kStride = 1>
__device__ inline float sum_over_row(float x) {
#pragma unroll
  for (int bit = kStride; bit < ChunkMover<N>::kRowThreads; bit *= 2) {
    x += __shfl_xor_sync(kWholeWarp, x, bit);
  }
  return x;
}

// Takes from the thread's piece of a gradient what would only change the length of x.
template <class T, class X, int N>
__device__ inline void project(HalfTile<N>& gradient, HalfTile<N>& x) {
  const int row = ChunkMover<N>::own_row(), piece = threadIdx.x % ChunkMover<N>::kRowThreads;
  auto& place = reinterpret_cast<Packed<T, 8>&>(gradient.piece(row, piece));
  const Packed<T, 8> d = place;
  const Packed<X, 8> own = reinterpret_cast<Packed<X, 8>&>(x.piece(row, piece));
  float along = 0.0f, square = 0.0f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    along += own[i] * d[i];
    square += own[i] * own[i];
  }
  along = sum_over_row<N>(along) * ptx::reciprocal(sum_over_row<N>(square) + kNormEpsilon);
  place = Packed<T, 8>::of([&](int i) { return d[i] - along * own[i]; });
}

template <class T, class W, int N>
struct Backward {
  using Sweep = delta_rule::Sweep<T, W, N>;
  using Crossing = jax_rwkv::Crossing<N, kByChannel<W> ? 4 : kSlices<N>>;
  using Terms = BoundaryTerms;
  using Extra = FragmentStore<kSlices<N>>;  // Z^T.
  // The type of q and k once they are prepared.
  using Raw = std::conditional_t<kByChannel<W>, T, BFloat16>;
  // Each warp's part of the gates' gradients, in the order of ChunkGates.
  using GateParts = PerToken[kSlices<N>][2];

  struct Slot : ChannelTiles<W, N> {
    __device__ Keys<N> keys() {
      if constexpr (kByChannel<W>) {
        return {dq, dk, this->b};
      } else {
        return {q, k, k};
      }
    }
    __device__ GateParts& gate_parts() {
      if constexpr (kByChannel<W>) {
        return reinterpret_cast<GateParts&>(this->b);
      } else {
        return own_parts;
      }
    }

    HalfTile<N> q, k, dq, dk;
    union {
      HalfTile<N> dy, v;
    };
    FragmentStore<kSlices<N>> errors;
    Prepared<W, N> prepared;  // Its pairings give way to their gradients.
    std::conditional_t<kByChannel<W>, char, GateParts> own_parts;
  };

  template <class Visit>
  __device__ void for_inputs(Slot& slot, const ChunkMover<N>& mover, Visit visit) const {
    if constexpr (kByChannel<W>) visit(mover, slot.w, call.inputs.w);
    visit(mover.grouped(), slot.q, call.inputs.r);
    visit(mover.grouped(), slot.k, call.inputs.k);
    visit(mover, slot.dy, call.dy);
  }

  __device__ void fetch(Slot& slot, const ChunkMover<N>& mover, const Record<N>& record,
                        int c) const {
    for_inputs(slot, mover, [](const auto& by, auto& tile, auto from) { by.fetch(tile, from); });
    const auto copy = [](uint4* to, const uint4* from) { ptx::copy_async(to, from, true); };
    move_pieces<2 * N>(slot.errors, record.chunks[c].errors, copy);
    move_pieces<2 * N>(slot.prepared.saved, record.chunks[c].saved, copy);
  }

  __device__ void prefetch(Slot& slot, const ChunkMover<N>& mover) const {
    for_inputs(slot, mover, [](const auto& by, auto& tile, auto from) { by.prefetch(tile, from); });
  }

  __device__ void drain(Slot& slot, const ChunkMover<N>& mover) const {
    const Gradients& to = call.gradients;
    if (call.inputs.normalize) {
      project<T, Raw>(slot.dq, slot.q);
      project<T, Raw>(slot.dk, slot.k);
    }
    mover.drain(to.r, slot.dq);
    mover.drain(to.k, slot.dk);
    mover.drain(to.v, slot.v);
    if constexpr (kByChannel<W>) mover.drain(to.w, slot.w);

    const int place = threadIdx.x % ChunkMover<N>::kRowThreads;
    const bool has_part = !kByChannel<W> || place % 2 == 0;
    const float sum =
        sum_over_row<N, 2>(has_part ? slot.gate_parts()[place / 2][place % 2][mover.row] : 0.0f);
    if (place < 2 && mover.exists) {
      ChunkGates& gates = static_cast<ChunkGates*>(to.gates)[mover.chunk];
      (place ? gates.log_decay : gates.beta)[mover.row] = mover.real ? sum : 0.0f;
    }
  }

  // The record has the pairings, so each warp is left with its own slice of the tiles.
  __device__ static void prepare(Slot* slots, const FlagWindow<kForward>& flags) {
    const int warp = warp_index();
    const auto convert = [&](HalfTile<N>& tile) {
      if constexpr (!kIsBFloat16<T>) {
        const Fragment converted = pack(unpack<T>(load<kLeft>(tile, warp)));
        __syncwarp();
        store(tile, warp, converted);
      }
    };
#pragma unroll 2
    for (int c = 0; c < kSpanChunks<N>; ++c) {
      Slot& slot = slots[c];
      Prepared<W, N>& prepared = slot.prepared;
      const ChunkFlags own_flags = flags[c];
      if (threadIdx.x == 0) prepared.flags = own_flags;
      convert(slot.dy);
      if constexpr (kByChannel<W>) {
        const LogDecays<float, kTokenRows> w(slot.w, warp);
        const Fragment q = load<kLeft>(slot.q, warp), k = load<kLeft>(slot.k, warp);
        store_decayed<false>(slot.keys(), prepared.decay, warp, unpack<T>(q), unpack<T>(k), w);
      } else {
        convert(slot.q);
        convert(slot.k);
        if (threadIdx.x == 0) prepared.decay.factor = prepared.saved.decay;
      }
    }
  }

  __device__ static void write(Accumulator (&state)[kSlices<N>], Slot& slot,
                               const Fragment& writers) {
    const Fragment tile = load_transposed<kLeft>(slot.keys().b, warp_index());
    const SplitFragment b = split(unpack(tile) * by_column(slot.prepared.saved.b));
    const auto add = [&](const Fragment& part) {
#pragma unroll
      for (int slice = 0; slice < kSlices<N>; ++slice) {
        add_product(state[slice], part & writers, load<kRight>(slot.errors, slice));
      }
    };
    if (slot.prepared.saved.delicate) add(b.low);
    add(b.high);
  }

  __device__ static Accumulator advance(ValueRows<N>& g, Slot& slot, Extra& z_store) {
    const Advanced advanced = delta_rule::advance<kBackward, 1>(
        &g, slot.keys(), slot.prepared, unpack(load_transposed<kLeft>(slot.dy, warp_index())));
    store(z_store, warp_index(), advanced.solved);
    return advanced.output;
  }

  __device__ static void advanced(Slot&, int) {}

  // E in one slice of values: [token, value].
  struct Written {
    __device__ Written(Slot& slot, int slice)
        : errors(load_transposed<kRight>(slot.errors, slice)) {}
    Fragment errors;
  };

  __device__ static void add_exit_terms(Terms& terms, const Fragment& entry, const Fragment& g,
                                        const Written& written) {
    add_product(terms.b, g, written.errors);
    add_product(terms.through, entry, g);
  }

  // The first two warps also find a pairing's gradient each.
  __device__ static void sum_over_values(Terms& terms, const KeyRows<N>& entry, Crossing& g,
                                         Slot& slot, Extra& z_store) {
    const bool of_q = warp_index() == kOfQ;
    Accumulator d_pairing{};
    const auto sum = [&](auto with_pairing) {
#pragma unroll
      for (int slice = 0; slice < kSlices<N>; ++slice) {
        const Fragment dy = load<kRight>(slot.dy, slice);
        const Fragment z = load_transposed<kRight>(z_store, slice);
        const Written written(slot, slice);
        if constexpr (decltype(with_pairing)::value) {
          add_product(d_pairing, select(of_q, dy, z), written.errors);
        }
        add_product(terms.r, entry.at[slice], dy);
        add_product(terms.a, entry.at[slice], z);
        if (slice >= Crossing::kFirstHeld) {
          add_exit_terms(terms, entry.at[slice], g.receive(slice), written);
        }
      }
    };
    if (warp_index() > kOfK) return sum(std::false_type{});
    sum(std::true_type{});

    Saved& saved = slot.prepared.saved;
    const ChunkFlags flags = slot.prepared.flags;
    d_pairing = d_pairing * by_column(saved.k_norm) * by_row(of_q ? saved.q_norm : saved.k_norm);
    if (!of_q) d_pairing = Accumulator{} - d_pairing;
    if constexpr (!kByChannel<W>) d_pairing = d_pairing * HeadLogDecays(saved.gates).between();
    Fragment mask = select(of_q, run_mask<kUpTo>(), run_mask<kBefore>());
    if (flags.resets()) mask = mask & flags.same_document();
    store(saved.pairings, warp_index(), pack(d_pairing * by_column(saved.gates.beta)) & mask);
    store(saved.pairings, warp_index() + kOfQWithoutBeta, pack(d_pairing) & mask);
  }

  __device__ static void finish_keys(Terms& terms, Slot& slot) {
    const int warp = warp_index();
    Saved& saved = slot.prepared.saved;
    const ChunkFlags flags = slot.prepared.flags;
    const Fragment raw_q = load_transposed<kLeft>(slot.q, warp);
    const Fragment raw_k = load_transposed<kLeft>(slot.k, warp);
    const Accumulator q = unpack<Raw>(raw_q), k = unpack<Raw>(raw_k);
    const Accumulator beta = by_column(saved.gates.beta);
    const PerRow decay = slot.prepared.decay.by_row(warp);
    KeyGradients d;
    if constexpr (kByChannel<W>) {
      const LogDecays<float, kChannelRows> w(slot.w, warp);
      d = boundary_gradients(terms, saved, exp(w.sum<kUpTo>()), exp(w.sum<kAfter>()), flags);
      spread_over_tokens(d, q, k, beta, decay);
      add_pairs_by_channel(d, q, k, beta, w, saved.pairings);
      __syncwarp();
      store_transposed<float>(slot.w, warp, d.w);
    } else {
      const Accumulator none = accumulator_of([](int) { return 1.0f; });
      d = boundary_gradients(terms, saved, none, none, flags);
      spread_over_tokens(d, q, k, beta, decay);
      add_pairs_by_head(d, raw_q, raw_k, saved.pairings);
      store_column_sums(slot.gate_parts()[warp][1], d.w);
    }
    store_column_sums(slot.gate_parts()[warp][0], k * d.b);
    store_transposed<T>(slot.dq, warp, d.q);
    store_transposed<T>(slot.dk, warp, d.k + beta * d.b);
  }

  __device__ static void finish() {}

  const BackwardCall& call;
  const HeadSequence<N>& sequence;
};

}  // namespace
}  // namespace jax_rwkv::delta_rule

namespace jax_rwkv {

cudaError_t DeltaRule::backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_backward<delta_rule::Backward, 64>(call, stream);
}

}  // namespace jax_rwkv

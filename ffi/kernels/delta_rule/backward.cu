// The delta rule as the rule of the backward pass; see matrix_state/backward.cuh.
#include "kernels/common/vectors.cuh"
#include "kernels/delta_rule/key_gradients.cuh"
#include "kernels/delta_rule/sweep.cuh"
#include "kernels/matrix_state/backward.cuh"

namespace jax_rwkv::delta_rule {
namespace {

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
  constexpr int kLanes = ChunkMover<N>::kRowThreads;
  along = sum_over_lanes<kLanes>(along) *
          ptx::reciprocal(sum_over_lanes<kLanes>(square) + kNormEpsilon);
  place = Packed<T, 8>::of([&](int i) { return d[i] - along * own[i]; });
}

__device__ inline float sum_of_squares(const Fragment& rounded) {
  const Accumulator x = unpack(rounded);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) sum += x.at[i] * x.at[i];
  return sum;
}

template <class T, class W, int N>
struct Backward {
  using Sweep = delta_rule::Sweep<T, W, N>;
  using Keys = typename Sweep::Keys;
  using Crossing = jax_rwkv::Crossing<N, kByChannel<W> ? 4 : kSlices<N>>;
  using Extra = HalfTile<N>;  // W. Its low part waits in dk.
  // The type of q and k once they are prepared.
  using Raw = std::conditional_t<kByChannel<W>, T, BFloat16>;

  struct Terms : BoundaryTerms {
    Accumulator overlap;  // In the two warps that follow those of the pairings.
  };

  struct Slot : ChannelTiles<W, N> {
    __device__ Keys keys() {
      if constexpr (kByChannel<W>) {
        return {dq, dk, this->b, reinterpret_cast<typename Keys::LowParts*>(&this->w)};
      } else {
        return {q, k, k, &dq};
      }
    }
    __device__ bool is_precise() const { return prepared.saved.precise; }
    __device__ Fragment low_errors_in(int slice) const {
      return (*low_errors)[slice][lane_index()];
    }

    HalfTile<N> q, k, dq, dk;
    union {
      HalfTile<N> dy, v;
    };
    FragmentStore<kSlices<N>> errors;
    Prepared<W, N> prepared;  // Its pairings give way to their gradients.
    PerToken d_beta;
    PerToken d_log_decay[kByChannel<W> ? 1 : kSlices<N>];  // The head's: each warp's part.
    const LowErrors<N>* low_errors;                        // In the record.
    bool g_dwarfs_reads;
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
    if (threadIdx.x == 0) slot.low_errors = &record.low_errors[c];
  }

  __device__ void prefetch(Slot& slot, const ChunkMover<N>& mover, const Record<N>& record,
                           int c) const {
    for_inputs(slot, mover, [](const auto& by, auto& tile, auto from) { by.prefetch(tile, from); });
    prefetch_whole(record.chunks[c]);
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

    const bool of_decay = lane_index() >= kChunkTokens;
    if (!mover.moves_gates || !mover.gate.exists || (kByChannel<W> && of_decay)) return;
    const int token = lane_index() % kChunkTokens;
    float d_log_decay = 0.0f;
    if constexpr (!kByChannel<W>) {
      for (const PerToken& part : slot.d_log_decay) d_log_decay += part[token];
    }
    const float gradient = of_decay ? d_log_decay : slot.d_beta[token];
    static_cast<float*>(of_decay ? to.w : to.gates)[mover.gate.offset] =
        mover.gate.real ? gradient : 0.0f;
  }

  // The record has the pairings, so each warp is left with its own slice of the tiles.
  template <class Slots>
  __device__ void prepare(Slots slots, const FlagWindow<kForward>& flags) const {
    const int warp = warp_index();
#pragma unroll 2
    for (int c = 0; c < kSpanChunks<N>; ++c) {
      Slot& slot = slots[c];
      Prepared<W, N>& prepared = slot.prepared;
      const ChunkFlags own_flags = flags[c];
      const bool precise = slot.is_precise() || g_dwarfs_reads;
      if (threadIdx.x == 0) {
        prepared.flags = own_flags;
        prepared.precise = precise;
      }
      if (slot.is_precise()) prefetch_whole(*slot.low_errors);
      if constexpr (!kIsBFloat16<T>) {
        const Fragment converted = pack(unpack<T>(load<kLeft>(slot.dy, warp)));
        __syncwarp();
        store(slot.dy, warp, converted);
      }
      if constexpr (kByChannel<W>) {
        const Fragment q = load<kLeft>(slot.q, warp), k = load<kLeft>(slot.k, warp);
        Decayed(unpack<T>(q), unpack<T>(k), {slot.w, warp})
            .store_in(slot.keys(), prepared.decay, warp, precise);
      } else {
        if constexpr (Keys::kAreRounded) store_converted(slot.keys(), warp, precise);
        if (threadIdx.x == 0) prepared.decay.factor = prepared.saved.decay;
      }
    }
  }

  __device__ static void write(Accumulator (&state)[kSlices<N>], Slot& slot,
                               const Fragment& writers) {
    const Saved& saved = slot.prepared.saved;
    const Keys keys = slot.keys();
    Accumulator tile = unpack(load_transposed<kLeft>(keys.b, warp_index()));
    if (Keys::kAreRounded && slot.is_precise()) {
      tile = tile + unpack(keys.template low<kLeft, true>(kOfB, warp_index()));
    }
    const Accumulator b = tile * (by_column(saved.b) * by_column(saved.beta));
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(state[slice], pack(b) & writers, load<kRight>(slot.errors, slice));
    }
    if (!slot.is_precise()) return;
    const SplitFragment parts = split(b) & writers;
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(state[slice], parts.low, load<kRight>(slot.errors, slice));
      add_product(state[slice], parts.high, slot.low_errors_in(slice));
    }
  }

  __device__ static Accumulator advance(ValueRows<N>& g, Slot& slot, Extra& w_store) {
    const int warp = warp_index();
    const Advanced advanced = delta_rule::advance<kBackward, 1>(
        &g, slot.keys(), slot.prepared, unpack(load_transposed<kLeft>(slot.dy, warp)));
    store<true>(w_store, warp, pack(advanced.solved));
    if (slot.is_precise()) {
      if constexpr (kByChannel<W>) __syncthreads();  // Until then, dk holds A.
      store<true>(slot.dk, warp, split(advanced.solved).low);
    }
    return advanced.output;
  }

  __device__ void advanced(Slot& slot, int chunk) const {
    if constexpr (kByChannel<W>) {
      if (!slot.prepared.precise) return;
      sequence.mover(chunk, slot.prepared.flags).fetch(slot.w, call.inputs.w);
      ptx::commit_copies();
    }
  }

  // E in one slice of values: [token, value].
  struct Written {
    __device__ Written(Slot& slot, int slice)
        : errors(load_transposed<kRight>(slot.errors, slice)), slot(slot), slice(slice) {}
    __device__ Fragment low() const { return transpose(slot.low_errors_in(slice)); }

    Fragment errors;
    Slot& slot;
    int slice;
  };

  template <bool kWithLowPart = true>
  __device__ static void add_exit_terms(Terms& terms, const Fragment& entry, const Fragment& g,
                                        const Written& written) {
    add_product(terms.b, g, written.errors);
    add_product(terms.through, entry, g);
    if (kWithLowPart && written.slot.is_precise()) add_product(terms.b, g, written.low());
  }

  // Some warps have a side job: the first two find a pairing's gradient each.
  __device__ static void sum_over_values(Terms& terms, const KeyRows<N>& entry, Crossing& g,
                                         Slot& slot, Extra& w_store) {
    const bool of_q = warp_index() % 2 == 0;
    if (warp_index() < 2) {
      const Accumulator weights = weigh_pairing<W>(slot.prepared.saved, of_q);
      const Accumulator pairs = sum_pairing(of_q, slot, w_store);
      if (!of_q) store_diagonal(slot.d_beta, pairs);  // Each token's W times its E.
      store_pairing(slot.prepared, of_q, pairs * weights);
    } else if (!kByChannel<W> && warp_index() < 4) {
      terms.overlap = overlap<BFloat16>(of_q ? slot.q : slot.k, slot.k);
    }
    if (warp_index() == kSlices<N> / 2) compare_sizes(g, slot, w_store);
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(terms.r, entry.at[slice], load<kRight>(slot.dy, slice));
      add_product(terms.a, entry.at[slice], load<kRight>(w_store, slice));
      if (slice >= Crossing::kFirstHeld) {
        add_exit_terms<false>(terms, entry.at[slice], g.receive(slice), {slot, slice});
      }
    }
    if (slot.is_precise()) {
#pragma unroll
      for (int slice = 0; slice < kSlices<N>; ++slice) {
        add_product(terms.a, entry.at[slice], load<kRight>(slot.dk, slice));
        if (slice >= Crossing::kFirstHeld) {
          add_product(terms.b, g.receive(slice), transpose(slot.low_errors_in(slice)));
        }
      }
    }
    if (kByChannel<W> && slot.prepared.precise) ptx::wait_for_copies<1>();
  }

  // dY E^T or W E^T.
  __device__ static Accumulator sum_pairing(bool of_q, Slot& slot, Extra& w_store) {
    HalfTile<N>& readers = of_q ? slot.dy : w_store;
    Accumulator sum{};
#pragma unroll
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      add_product(sum, load<kLeft>(readers, slice), Written(slot, slice).errors);
    }
    if (!slot.is_precise()) return sum;
#pragma unroll 4
    for (int slice = 0; slice < kSlices<N>; ++slice) {
      const Written written(slot, slice);
      add_product(sum, load<kLeft>(readers, slice), written.low());
      if (!of_q) add_product(sum, load<kLeft>(slot.dk, slice), written.errors);
    }
    return sum;
  }

  // Under a weak decay, G grows without end where no key erases it, and its rounding with it. A
  // sample shows that: W is then smaller than G in every lane.
  __device__ static void compare_sizes(Crossing& g, Slot& slot, Extra& w_store) {
    constexpr int kSlice = kSlices<N> - 1;
    const float usual = sum_of_squares(g.receive(kSlice)) * slot.prepared.saved.key_square;
    const float found = sum_of_squares(load<kLeft>(w_store, kSlice));
    const bool is_usual = __any_sync(kWholeWarp, found >= usual);
    if (lane_index() == 0) slot.g_dwarfs_reads = !is_usual;
  }

  __device__ void finish_keys(Terms& terms, Slot& slot) {
    g_dwarfs_reads = slot.g_dwarfs_reads;
    slot.is_precise() ? finish_keys_in<true>(terms, slot) : finish_keys_in<false>(terms, slot);
  }

  template <bool kPrecise>
  __device__ static void finish_keys_in(Terms& terms, Slot& slot) {
    const int warp = warp_index();
    Saved& saved = slot.prepared.saved;
    const Fragment raw_q = load_transposed<kLeft>(slot.q, warp);
    const Fragment raw_k = load_transposed<kLeft>(slot.k, warp);
    const Accumulator q = unpack<Raw>(raw_q), k = unpack<Raw>(raw_k);
    const auto through_states = [&](const Accumulator& entering, const Accumulator& leaving) {
      return boundary_gradients<kPrecise>(terms, saved, q, k, entering, leaving,
                                          slot.prepared.decay.by_row(warp), slot.prepared.flags);
    };
    KeyGradients d;
    if constexpr (kByChannel<W>) {
      const LogDecays<float, kChannelRows> w(slot.w, warp);
      d = through_states(exp(w.sum<kUpTo>()), exp(w.sum<kAfter>()));
      add_pairs_by_channel<kPrecise>(d, q, k, w, saved.pairings);
      __syncwarp();
      store_transposed<float>(slot.w, warp, d.w);
    } else {
      const Accumulator none = accumulator_of([](int) { return 1.0f; });
      d = through_states(none, none);
      add_pairs_by_head<kPrecise>(d, raw_q, raw_k, saved.pairings);
      if (warp / 2 == 1) {
        d.w = d.w + decay_within_pairs(terms.overlap,
                                       load_operand<true>(saved.pairings, warp % 2 ? kOfK : kOfQ));
      }
      store_column_sums(slot.d_log_decay[warp], d.w);
    }
    store_transposed<T>(slot.dq, warp, d.q);
    store_transposed<T>(slot.dk, warp, d.k);
  }

  __device__ static void finish() {}

  const BackwardCall& call;
  const HeadSequence<N>& sequence;
  bool g_dwarfs_reads = false;  // In the chunk that was finished last.
};

}  // namespace
}  // namespace jax_rwkv::delta_rule

namespace jax_rwkv {

cudaError_t DeltaRule::backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_backward<delta_rule::Backward, 64>(call, stream);
}

}  // namespace jax_rwkv

// The backward pass through WKV-7 and RWKV-7's gates; see gated.cuh.
//
// Work: the walkers prepare and walk a span as in matrix_state/backward.cuh. Meanwhile the porters
//       take the later span's gradients back through the gates, and fetch and gate the earlier
//       span in its place. Where a card has room for only one span, they take turns.
// Cost: bound by the warps' instructions. The porters read the projections twice, mostly from L2.
#include "kernels/matrix_state/backward.cuh"
#include "kernels/wkv7/backward.cuh"
#include "kernels/wkv7/gated.cuh"

namespace jax_rwkv::wkv7::gated {
namespace {

using Rule = ChunkGradients<BFloat16, MildLogDecay, N>;
using Slot = Rule::Slot;

struct Shared {
  using Span = Slot[kChunks];

  // One or two spans follow.
  __device__ Slot* slots(int span, int spans) {
    return reinterpret_cast<Span*>(this + 1)[span & (spans - 1)];
  }

  Exchange<Rule> exchange;
  alignas(128) float parameters[kGateParameters * N];
};
static_assert(sizeof(Shared) + sizeof(Shared::Span) <= kPortableSharedBytes);

// What the gates' backward pass reads of a token. Padding reads as zeros.
struct Reread {
  __device__ Reread(const GatedBackwardCall& call, const Mover& mover) {
    const auto read = [&](const void* tensor, bool wanted) {
      const uint4 x = wanted ? __ldcs(piece_in(tensor, mover)) : uint4{};
      return reinterpret_cast<const Piece&>(x);
    };
    const Inputs& in = call.inputs;
    const bool real = mover.real, blends = real && in.v_first;
    r = read(in.r, real), k = read(in.k, real), decay = read(in.w, real);
    rate = read(in.rate, real), d_bonus_v = read(call.d_bonus_v, real);
    v = read(in.v, blends), v_first = read(in.v_first, blends), blend = read(in.blend, blends);
    d_v_first = read(call.d_v_first, mover.exists && call.d_v_first);
    d_score = real ? call.d_score[mover.offset / N] : 0.0f;
  }

  Piece r, k, decay, rate, d_bonus_v, v, v_first, blend, d_v_first;
  float d_score;
};

class Porter {
 public:
  __device__ Porter(const GatedBackwardCall& call, const HeadSequence<N>& sequence,
                    const Record<N>* records, Shared& shared)
      : call_(call), sequence_(sequence), records_(records), shared_(shared) {}

  __device__ void work(int first_span, int last_span, int spans) {
    const float* parameters = of_this_head(call_.inputs.u, kGateParameters * N);
    for (int i = porter_index(); i < kGateParameters * N; i += kGroupThreads) {
      shared_.parameters[i] = parameters[i];
    }
    ptx::sync_group(kPorters, kGroupThreads);

    // The window starts at the span that enters, and reaches the one that leaves.
    FlagWindow<kForward> flags(sequence_, last_span * kChunks);
    Reread next(call_, {});
    for (int span = last_span;; --span) {
      Slot* slots = shared_.slots(span, spans);
      const bool enters = span >= first_span, leaves = span + spans <= last_span;
      const auto mover = [&](int c) {
        return porter_mover(sequence_, span * kChunks + c, flags[c]);
      };
#pragma unroll 1
      for (int c = 0; c < kChunks; ++c) {
        if (leaves) {
          const Reread own = next;
          if (c + 1 < kChunks) next = {call_, mover(spans * kChunks + c + 1)};
          drain(slots[c], own, mover(spans * kChunks + c));
        }
        if (enters) fetch(slots[c], mover(c), records_[span], c);
        ptx::commit_copies();
      }
      if (span + spans == first_span) break;

      const FlagWindow<kForward> next_flags(sequence_, (span - 1) * kChunks);
      const bool next_leaves = span + spans - 1 <= last_span;
      if (next_leaves) prefetch_for_drain(span + spans - 1);
      if (enters) {
        Gates::Parameters p;
        load_parameters(p, shared_.parameters);
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          c + 1 < kChunks ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
          make_keys(slots[c], p, mover(c));
        }
      }
      if (next_leaves) next = {call_, mover((spans - 1) * kChunks)};
      flags = next_flags;
      hand_over();
      if (spans == 1) hand_over();
    }
    write_sums();
  }

 private:
  __device__ void fetch(Slot& slot, const Mover& mover, const Record<N>& record, int c) const {
    fetch_projections(slot, call_.inputs, mover);
    mover.fetch(slot.dy, call_.dy);
    ptx::copy_async(slot.u.pieces[0] + porter_index(), record.u[c].pieces[0] + porter_index(),
                    true);
    if (c == 0 && porter_index() < sizeof record.entry / 128) {
      ptx::prefetch_to_l2(reinterpret_cast<const char*>(&record.entry) + 128 * porter_index());
    }
  }

  // The tensors that have not been read yet. Two threads take each token of the span.
  __device__ void prefetch_for_drain(int span) const {
    const int token = porter_index() / 2;
    const Mover mover =
        sequence_.mover(span * kChunks + token / kChunkTokens, {}, token % kChunkTokens);
    const auto prefetch = [&](const void* even, const void* odd) {
      const void* tensor = porter_index() % 2 ? odd : even;
      if (tensor && mover.exists) ptx::prefetch_to_l2(mover.piece_in<BFloat16>(tensor, 0));
    };
    prefetch(call_.inputs.v_first, call_.inputs.blend);
    prefetch(call_.d_bonus_v, call_.d_v_first);
  }

  __device__ void drain(Slot& slot, const Reread& x, const Mover& mover) {
    const auto cotangent = [&](auto& tile) {
      Piece piece{};
      if (mover.real) piece = piece_of(tile, mover);
      return Values(piece);
    };
    const GatedBackwardCall::Gradients& to = call_.gradients;
    Gates::Parameters p;
    load_parameters(p, shared_.parameters);
    const Gates::Projections d =
        Gates({x.r, x.k, x.decay, x.rate}, p, mover.real, SumOverHead{})
            .pull_back({cotangent(slot.keyed.r), cotangent(slot.w), cotangent(slot.keyed.k),
                        cotangent(slot.keyed.a), cotangent(slot.keyed.b), x.d_score},
                       p, sums_, SumOverHead{});
    write(to.r, mover, rounded(d.r));
    write(to.k, mover, rounded(d.k));
    write(to.w, mover, rounded(d.decay));
    write(to.rate, mover, rounded(d.rate));

    const Values dv = cotangent(slot.v) + x.d_bonus_v;
    if (!to.v_first) return write(to.v, mover, rounded(dv + x.d_v_first));
    const auto d_values = Blend(x.v_first, x.blend, p[kV0]).pull_back(dv, x.v, sums_[kV0]);
    write(to.v, mover, rounded(d_values.v));
    write(to.v_first, mover, rounded(d_values.v_first + x.d_v_first));
    write(to.blend, mover, rounded(d_values.blend));
  }

  // Adds up the rows' sums in this segment's partial, and zeroes its share of the unused ones.
  __device__ void write_sums() {
    constexpr int kSize = kGateParameters * N;
    auto* rows = reinterpret_cast<Values(*)[kGateParameters][Mover::kRowThreads]>(&shared_ + 1);
    ptx::sync_group(kPorters, kGroupThreads);
#pragma unroll
    for (int i = 0; i < kGateParameters; ++i) {
      rows[porter_index() / Mover::kRowThreads][i][own_piece()] = sums_[i];
    }
    ptx::sync_group(kPorters, kGroupThreads);
    const int partials = call_.gradients.partials;
    float* sums = of_this_head(call_.gradients.sums, partials * kSize);
    for (int i = porter_index(); i < kSize; i += kGroupThreads) {
      float total = 0.0f;
      for (int row = 0; row < kChunkTokens; ++row) total += reinterpret_cast<float*>(rows[row])[i];
      for (int at = blockIdx.y; at < partials; at += gridDim.y, total = 0.0f) {
        sums[at * kSize + i] = total;
      }
    }
  }

  const GatedBackwardCall& call_;
  const HeadSequence<N>& sequence_;
  const Record<N>* records_;
  Shared& shared_;
  Gates::Parameters sums_ = {};
};

__global__ void __launch_bounds__(2 * kGroupThreads, 1)
    backward_kernel(const GatedBackwardCall call, const int spans) {
  Shared& shared = *static_cast<Shared*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const Segment<N> segment(sequence, blockIdx.y, gridDim.y);
  const int first_span = segment.first / kChunks, last_span = segment.end / kChunks - 1;
  const auto* records = of_this_head(static_cast<const Record<N>*>(call.records),
                                     sequence.count(kChunks * kChunkTokens));
  if (porter_index() >= 0) {
    return Porter(call, sequence, records, shared).work(first_span, last_span, spans);
  }

  ValueRows<N> g;
  segment.read_entry(g, of_this_head(call.d_final_state, N * N), call.gradients.r);
  Rule rule;
  const auto sync = [] { ptx::sync_group(kWalkers, kGroupThreads); };
  for (int span = last_span; span >= first_span; --span) {
    const ChunkFlags flags = sequence.flags(span * kChunks + warp_index());
    const KeyRows<N> entry = records[span].entry.read_transposed();
    Slot *slots = shared.slots(span, spans), &own = slots[warp_index()];
    hand_over();
    prepare<BFloat16>(own.keyed, flags, own.w, own.prepared);
    sync();
    walk_span(
        rule, slots, shared.exchange, nullptr, g, [&](int) { return entry.transposed(); }, sync,
        [](int, Moment) {});
    if (spans == 1) hand_over();
  }
  if (spans == 2) hand_over();
  if (call.d_state && blockIdx.y == 0) g.write(of_this_head(call.d_state, N * N));
}

}  // namespace
}  // namespace jax_rwkv::wkv7::gated

namespace jax_rwkv {

cudaError_t Wkv7::gated_backward(const GatedBackwardCall& call, cudaStream_t stream) {
  using namespace wkv7::gated;
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const auto bytes = [](int spans) -> int { return sizeof(Shared) + spans * sizeof(Shared::Span); };
  const int spans = bytes(2) <= device.shared_bytes_per_block ? 2 : 1;
  const int segments = std::min(wkv7::gated::count_segments<kBackward>(call.sequences, device),
                                call.gradients.partials);
  const Split split{call.sequences, segments, call.d_final_state, call.gradients.r};
  Inputs inputs = call.inputs;
  inputs.v = call.dy;
  inputs.v_first = nullptr;
  if (const cudaError_t status =
          find_entry_states<kBackward, Sweep>(split, inputs, device, stream)) {
    return status;
  }
  return launch(wkv7::gated::backward_kernel, head_grid(call.sequences, segments),
                2 * kGroupThreads, bytes(spans), stream, call, spans);
}

}  // namespace jax_rwkv

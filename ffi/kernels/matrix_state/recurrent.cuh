// Both passes for float32 inputs: token by token, in float32 throughout.
//
// Work:     a block per (row, head), a chunk at a time. In the backward pass a chunk has two
//           stages. Threads that own values take the state's gradient G back through it, for dv.
//           Then threads that own a key replay each element of S and G, and sum the other gradients
//           over values.
// Cost:     bound by arithmetic.
// Aliasing: final_state may equal state, since each element has one owner.
//
// A `Rule` has these, and wkv6/recurrent.cu is the shorter example:
//   Slot, BackwardSlot  a chunk's inputs, with `w` and `v`; and also `dy`
//   Record              with the `state` on entry, as [value, key]
//   fetch, fetch_backward, drain
//   advance, retreat    take S forward and G back through a token; they return y and dv
//   Replay              a key's inputs and gradients at each token of a chunk
//   finish_chunk        completes a replay
//   finish              writes what is summed over time
#pragma once

#include "kernels/matrix_state/launch.cuh"
#include "kernels/matrix_state/sequence.cuh"
#include "kernels/matrix_state/state_patch.cuh"

namespace jax_rwkv {

template <int N>
using FloatTile = Tile<float, N>;

template <int N>
__device__ inline Quad& quad(FloatTile<N>& tile, int token, int index) {
  return reinterpret_cast<Quad&>(tile.piece(token, index));
}

template <int N>
__device__ inline auto vector(FloatTile<N>& tile, int token) {
  return [&tile, token](int index) { return quad(tile, token, index); };
}

// Waits for a chunk and turns its log decays into decays. Rounding a weak decay errs the same way
// at every token, which would add up over a long sequence; so each rounding error is `owed` to the
// channel's next token.
template <int N>
__device__ inline void receive_chunk(FloatTile<N>& w, float& owed) {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
  if (threadIdx.x < N) {
#pragma unroll 4
    for (int t = 0; t < kChunkTokens; ++t) {
      float& entry = w.at(t, threadIdx.x);
      if (entry > kWeakLogDecay && entry != 0.0f) {
        const float change = expm1f(entry) + owed;
        entry = 1.0f + change;
        owed = change - (entry - 1.0f);
      } else {
        entry = expf(entry);
      }
    }
  }
  __syncthreads();
}

template <class Slot, int N>
struct WithOutput {
  Slot slot;
  FloatTile<N> output;
};

template <class Rule, int N>
__global__ void __launch_bounds__(2 * N) recurrent_forward_kernel(const ForwardCall call) {
  auto& shared = *static_cast<WithOutput<typename Rule::Slot, N>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const int chunks = sequence.count(kChunkTokens);
  auto* records = of_this_head(static_cast<typename Rule::Record*>(call.records), chunks);
  const Rule rule{call.inputs};
  StatePatch<N> state;
  state.load(of_this_head(call.state, N * N));
  float owed = 0.0f;

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const ChunkFlags flags = sequence.flags(chunk);
    const ChunkMover<N> mover = sequence.mover(chunk, flags);
    auto* record = records ? records + chunk : nullptr;
    rule.fetch(shared.slot, mover);
    if (record) state.store_transposed(record->state);
    receive_chunk(shared.slot.w, owed);

    for (int t = 0; t < kChunkTokens; ++t) {
      if (!(flags.real() >> t & 1)) continue;
      if (flags.resets() >> t & 1) state = {};
      const Quad y = rule.advance(state, shared.slot, t, record);
      if (state.leads()) quad(shared.output, t, state.value_quad()) = y;
    }
    __syncthreads();
    mover.drain(call.y, shared.output);
  }
  state.store(of_this_head(call.final_state, N * N));
}

template <class Rule, int N>
__device__ inline void find_value_gradients(const Rule& rule,
                                            WithOutput<typename Rule::BackwardSlot, N>& shared,
                                            ChunkFlags flags, const float* d_exit) {
  StatePatch<N> g;
  g.load_transposed(d_exit);
  for (int t = kChunkTokens - 1; t >= 0; --t) {
    if (!(flags.real() >> t & 1)) continue;
    const Quad dv = rule.retreat(g, shared.slot, t);
    if (g.leads()) quad(shared.output, t, g.value_quad()) = dv;
    if (flags.resets() >> t & 1) g = {};
  }
}

// Two threads share a key, each with half of the values. Moves `d_state` to the chunk's entry.
template <int N, class Rule>
__device__ inline void find_key_gradients(Rule& rule, typename Rule::BackwardSlot& slot,
                                          ChunkFlags flags, const float* entry, float* d_state) {
  const int key = threadIdx.x % N, half = threadIdx.x / N;
  const int first = half * N / 2, end = first + N / 2;
  typename Rule::Replay replay{};
  replay.x.beside(slot, key, [](float& own, float shared) { own = shared; });
  float s = entry[first * N + key], g = d_state[first * N + key];
#pragma unroll 1
  for (int value = first; value < end; ++value) {
    const int next = min(value + 1, end - 1) * N + key;
    const float next_s = entry[next], next_g = d_state[next];
    d_state[value * N + key] = flags.resets() ? replay.element(slot, flags.resets(), value, s, g)
                                              : replay.element(slot, 0, value, s, g);
    s = next_s;
    g = next_g;
  }
#pragma unroll
  for (int t = 0; t < kChunkTokens; ++t) replay.d.w[t] *= replay.x.w[t];
  rule.finish_chunk(replay, key, flags);
  __syncthreads();
  if (half == 0) replay.d.beside(slot, key, [](float own, float& shared) { shared = own; });
  __syncthreads();
  if (half == 1) replay.d.beside(slot, key, [](float own, float& shared) { shared += own; });
}

template <class Rule, int N>
__global__ void __launch_bounds__(2 * N, 1) recurrent_backward_kernel(const BackwardCall call) {
  auto& shared =
      *static_cast<WithOutput<typename Rule::BackwardSlot, N>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const int chunks = sequence.count(kChunkTokens);
  const auto* records =
      of_this_head(static_cast<const typename Rule::Record*>(call.records), chunks);
  Rule rule{call.inputs};
  // G as [value, key]. The two stages own it differently, and it is too large for shared memory.
  float* running = of_this_head(call.scratch, N * N);
  StatePatch<N> g;
  g.load(of_this_head(call.d_final_state, N * N));
  g.store_transposed(running);
  float owed = 0.0f;

  for (int chunk = chunks - 1; chunk >= 0; --chunk) {
    const ChunkFlags flags = sequence.flags(chunk);
    const ChunkMover<N> mover = sequence.mover(chunk, flags);
    rule.fetch_backward(shared.slot, mover, records[chunk]);
    mover.fetch(shared.slot.dy, call.dy);
    receive_chunk(shared.slot.w, owed);

    find_value_gradients(rule, shared, flags, running);
    __syncthreads();
    find_key_gradients<N>(rule, shared.slot, flags, records[chunk].state, running);
    mover.template for_pieces<float>([&](int piece) {
      shared.slot.v.piece(mover.row, piece) = shared.output.piece(mover.row, piece);
    });
    __syncthreads();
    rule.drain(call.gradients, shared.slot, mover);
  }
  rule.finish(call.gradients);
  if (call.d_state) {
    g.load_transposed(running);
    g.store(of_this_head(call.d_state, N * N));
  }
}

template <template <int> class Rule>
cudaError_t launch_recurrent(const ForwardCall& call, cudaStream_t stream) {
  return with_head_size<32>(call.sequences.head_size, [&](auto n) {
    constexpr int N = decltype(n)::value;
    return launch(recurrent_forward_kernel<Rule<N>, N>, head_grid(call.sequences), 2 * N,
                  shared_bytes<WithOutput<typename Rule<N>::Slot, N>>(), stream, call);
  });
}

template <template <int> class Rule>
cudaError_t launch_recurrent(const BackwardCall& call, cudaStream_t stream) {
  return with_head_size<32>(call.sequences.head_size, [&](auto n) {
    constexpr int N = decltype(n)::value;
    return launch(recurrent_backward_kernel<Rule<N>, N>, head_grid(call.sequences), 2 * N,
                  shared_bytes<WithOutput<typename Rule<N>::BackwardSlot, N>>(), stream, call);
  });
}

}  // namespace jax_rwkv

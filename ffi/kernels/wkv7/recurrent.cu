// Both passes for float32 inputs: token by token, in float32 throughout.
//
// Work:     a block per (row, head), a chunk at a time. In the backward pass a chunk has two
// stages.
//           Threads that own values take the state's gradient G back through it, for z = b^T G and
//           dv. Given u = a^T S and z, the elements of S and G no longer interact, so threads that
//           own a key replay each element and sum the other gradients over values.
// Cost:     bound by arithmetic.
// Aliasing: final_state may equal state, since each element has one owner.
#include "kernels/common/launch.cuh"
#include "kernels/common/state_patch.cuh"
#include "kernels/wkv7/inputs.cuh"

namespace jax_rwkv::wkv7 {
namespace {

template <int N>
using FloatTile = Tile<float, N>;

template <int N>
struct ForwardSlot {
  Keyed<FloatTile<N>> keyed;
  FloatTile<N> w, v;  // w turns into the decay.
  FloatTile<N> y;
};

template <int N>
struct BackwardSlot {
  Keyed<FloatTile<N>> keyed;
  FloatTile<N> w, v;
  FloatTile<N> dy, u, z, dv;
};

template <int N>
struct FloatRecord {
  float state[N * N];  // [value, key].
  FloatTile<N> u;      // Unwritten where tokens are padding.
};
static_assert(sizeof(FloatRecord<64>) == 4 * record_elements(DType::kFloat32, 64));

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

template <int N>
__global__ void __launch_bounds__(2 * N) forward_kernel(const ForwardCall call) {
  auto& slot = *static_cast<ForwardSlot<N>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const int chunks = sequence.count(kChunkTokens);
  FloatRecord<N>* records = of_this_head(static_cast<FloatRecord<N>*>(call.records), chunks);
  StatePatch<N> state;
  state.load(of_this_head(call.state, N * N));
  const int own = state.value_quad();
  float owed = 0.0f;

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const ChunkFlags flags = sequence.flags(chunk);
    const ChunkMover<N> mover = sequence.mover(chunk, flags);
    fetch_inputs(slot, call.inputs, mover);
    if (records) state.store_transposed(records[chunk].state);
    receive_chunk(slot.w, owed);

    for (int t = 0; t < kChunkTokens; ++t) {
      if (!(flags.real() >> t & 1)) continue;
      if (flags.resets() >> t & 1) state = {};
      const Quad u = state.read(vector(slot.keyed.a, t));
      state.scale(vector(slot.w, t));
      state.write(vector(slot.keyed.k, t), quad(slot.v, t, own));
      state.write(vector(slot.keyed.b, t), u);
      const Quad y = state.read(vector(slot.keyed.r, t));
      if (state.leads()) {
        quad(slot.y, t, own) = y;
        if (records) quad(records[chunk].u, t, own) = u;
      }
    }
    __syncthreads();
    mover.drain(call.y, slot.y);
  }
  state.store(of_this_head(call.final_state, N * N));
}

template <int N>
__device__ inline void find_value_gradients(BackwardSlot<N>& slot, ChunkFlags flags,
                                            const float* d_exit) {
  StatePatch<N> g;
  g.load_transposed(d_exit);
  const int own = g.value_quad();
  for (int t = kChunkTokens - 1; t >= 0; --t) {
    Quad z{}, dv{};
    if (flags.real() >> t & 1) {
      g.write(vector(slot.keyed.r, t), quad(slot.dy, t, own));
      z = g.read(vector(slot.keyed.b, t));
      dv = g.read(vector(slot.keyed.k, t));
      g.scale(vector(slot.w, t));
      g.write(vector(slot.keyed.a, t), z);
      if (flags.resets() >> t & 1) g = {};
    }
    if (g.leads()) {
      quad(slot.z, t, own) = z;
      quad(slot.dv, t, own) = dv;
    }
  }
}

// One key's inputs or gradients at each token of a chunk.
struct KeyColumn {
  template <int N, class Visit>
  __device__ void beside(BackwardSlot<N>& slot, int key, Visit visit) {
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      visit(r[t], slot.keyed.r.at(t, key));
      visit(a[t], slot.keyed.a.at(t, key));
      visit(b[t], slot.keyed.b.at(t, key));
      visit(k[t], slot.keyed.k.at(t, key));
      visit(w[t], slot.w.at(t, key));
    }
  }

  float r[kChunkTokens], a[kChunkTokens], b[kChunkTokens], k[kChunkTokens], w[kChunkTokens];
};

// Replays one element of S forwards and of G backwards. Returns G's element on entry.
template <int N>
__device__ inline float replay(KeyColumn& d, const KeyColumn& x, BackwardSlot<N>& slot,
                               uint32_t resets, int value, float s, float g) {
  float before[kChunkTokens];
#pragma unroll
  for (int t = 0; t < kChunkTokens; ++t) {
    before[t] = resets >> t & 1 ? 0.0f : s;
    s = fmaf(x.b[t], slot.u.at(t, value), fmaf(x.k[t], slot.v.at(t, value), x.w[t] * before[t]));
    d.r[t] += s * slot.dy.at(t, value);
  }
#pragma unroll
  for (int t = kChunkTokens - 1; t >= 0; --t) {
    const float z = slot.z.at(t, value);
    g += x.r[t] * slot.dy.at(t, value);
    d.a[t] += before[t] * z;
    d.b[t] += g * slot.u.at(t, value);
    d.k[t] += g * slot.v.at(t, value);
    d.w[t] += g * before[t];
    g = resets >> t & 1 ? 0.0f : fmaf(x.a[t], z, x.w[t] * g);
  }
  return g;
}

// Two threads share a key, each with half of the values. Moves `d_state` to the chunk's entry.
template <int N>
__device__ inline void find_key_gradients(BackwardSlot<N>& slot, ChunkFlags flags,
                                          const float* entry, float* d_state) {
  const int key = threadIdx.x % N, half = threadIdx.x / N;
  const int first = half * N / 2, end = first + N / 2;
  KeyColumn x, d{};
  x.beside(slot, key, [](float& own, float shared) { own = shared; });
  float s = entry[first * N + key], g = d_state[first * N + key];
#pragma unroll 1
  for (int value = first; value < end; ++value) {
    const int next = min(value + 1, end - 1) * N + key;
    const float next_s = entry[next], next_g = d_state[next];
    d_state[value * N + key] = flags.resets() ? replay(d, x, slot, flags.resets(), value, s, g)
                                              : replay(d, x, slot, 0, value, s, g);
    s = next_s;
    g = next_g;
  }
#pragma unroll
  for (int t = 0; t < kChunkTokens; ++t) d.w[t] *= x.w[t];
  __syncthreads();
  if (half == 0) d.beside(slot, key, [](float own, float& shared) { shared = own; });
  __syncthreads();
  if (half == 1) d.beside(slot, key, [](float own, float& shared) { shared += own; });
}

template <int N>
__global__ void __launch_bounds__(2 * N, 1) backward_kernel(const BackwardCall call) {
  auto& slot = *static_cast<BackwardSlot<N>*>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(call.sequences);
  const int chunks = sequence.count(kChunkTokens);
  const auto* records = of_this_head(static_cast<const FloatRecord<N>*>(call.records), chunks);
  // G as [value, key]. The two stages own it differently, and it is too large for shared memory.
  float* running = of_this_head(call.scratch, N * N);
  StatePatch<N> g;
  g.load(of_this_head(call.d_final_state, N * N));
  g.store_transposed(running);
  float owed = 0.0f;

  for (int chunk = chunks - 1; chunk >= 0; --chunk) {
    const ChunkFlags flags = sequence.flags(chunk);
    const ChunkMover<N> mover = sequence.mover(chunk, flags);
    fetch_inputs(slot, call.inputs, mover);
    mover.fetch(slot.dy, call.dy);
    mover.template for_pieces<float>([&](int piece) {
      ptx::copy_async(&slot.u.pieces[mover.row][piece], &records[chunk].u.pieces[mover.row][piece],
                      mover.real);
    });
    receive_chunk(slot.w, owed);

    find_value_gradients(slot, flags, running);
    __syncthreads();
    find_key_gradients(slot, flags, records[chunk].state, running);
    mover.template for_pieces<float>(
        [&](int piece) { slot.v.piece(mover.row, piece) = slot.dv.piece(mover.row, piece); });
    __syncthreads();
    drain_gradients(call.gradients, slot, mover);
  }
  if (call.d_state) {
    g.load_transposed(running);
    g.store(of_this_head(call.d_state, N * N));
  }
}

}  // namespace

cudaError_t recurrent_forward(const ForwardCall& call, cudaStream_t stream) {
  return with_head_size(call.sequences.head_size, [&](auto n) {
    constexpr int N = decltype(n)::value;
    return launch(forward_kernel<N>, head_grid(call.sequences), 2 * N,
                  shared_bytes<ForwardSlot<N>>(), stream, call);
  });
}

cudaError_t recurrent_backward(const BackwardCall& call, cudaStream_t stream) {
  return with_head_size(call.sequences.head_size, [&](auto n) {
    constexpr int N = decltype(n)::value;
    return launch(backward_kernel<N>, head_grid(call.sequences), 2 * N,
                  shared_bytes<BackwardSlot<N>>(), stream, call);
  });
}

}  // namespace jax_rwkv::wkv7

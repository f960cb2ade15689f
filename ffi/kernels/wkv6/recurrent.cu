// WKV-5 and WKV-6 in float32; see matrix_state/recurrent.cuh.
#include "kernels/matrix_state/recurrent.cuh"
#include "kernels/wkv6/inputs.cuh"

namespace jax_rwkv::wkv6 {
namespace {

template <int N>
struct Recurrent {
  struct Slot {
    FloatTile<N> r, k, w, v;
  };
  struct BackwardSlot : Slot {
    FloatTile<N> dy;
  };
  struct Record {
    float state[N * N];
  };

  __device__ void fetch(Slot& slot, const ChunkMover<N>& mover) const {
    fetch_inputs(slot, inputs, mover);
  }
  __device__ void fetch_backward(Slot& slot, const ChunkMover<N>& mover, const Record&) const {
    fetch(slot, mover);
  }
  __device__ static void drain(const Gradients& gradients, Slot& slot, const ChunkMover<N>& mover) {
    drain_gradients(gradients, slot, mover);
  }

  // Going back is the same step, with r and k swapped.
  __device__ Quad step(StatePatch<N>& state, Slot& slot, int t, FloatTile<N>& reader,
                       FloatTile<N>& writer, FloatTile<N>& given) const {
    const Quad values = quad(given, t, state.value_quad());
    const float own = state.dot(vector(reader, t), vector(writer, t), bonus);
    const Quad output = add_scaled(state.read(vector(reader, t)), own, values);
    state.scale(vector(slot.w, t));
    state.write(vector(writer, t), values);
    return output;
  }
  __device__ Quad advance(StatePatch<N>& state, Slot& slot, int t, Record*) const {
    return step(state, slot, t, slot.r, slot.k, slot.v);
  }
  __device__ Quad retreat(StatePatch<N>& g, BackwardSlot& slot, int t) const {
    return step(g, slot, t, slot.k, slot.r, slot.dy);
  }

  struct Column {
    template <class Visit>
    __device__ void beside(Slot& slot, int key, Visit visit) {
#pragma unroll
      for (int t = 0; t < kChunkTokens; ++t) {
        visit(r[t], slot.r.at(t, key));
        visit(k[t], slot.k.at(t, key));
        visit(w[t], slot.w.at(t, key));
      }
    }

    float r[kChunkTokens], k[kChunkTokens], w[kChunkTokens];
  };

  struct Replay {
    // Takes one element of S forward and of G back. Returns G's element on entry.
    __device__ float element(BackwardSlot& slot, uint32_t resets, int value, float s, float g) {
      float before[kChunkTokens];
#pragma unroll
      for (int t = 0; t < kChunkTokens; ++t) {
        before[t] = resets >> t & 1 ? 0.0f : s;
        s = fmaf(x.k[t], slot.v.at(t, value), x.w[t] * before[t]);
      }
#pragma unroll
      for (int t = kChunkTokens - 1; t >= 0; --t) {
        const float v = slot.v.at(t, value), dy = slot.dy.at(t, value);
        d.r[t] += before[t] * dy;
        d.k[t] += g * v;
        d.w[t] += g * before[t];
        d_own[t] += v * dy;
        g = resets >> t & 1 ? 0.0f : fmaf(x.r[t], dy, x.w[t] * g);
      }
      return g;
    }

    Column x, d;
    float d_own[kChunkTokens];  // The gradient of a token's sum of r u k.
  };

  __device__ void finish_chunk(Replay& replay, int key, ChunkFlags flags) {
    const float u = bonus[key];
    float chunk_du = 0.0f, chunk_dw = 0.0f;
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      replay.d.r[t] += replay.d_own[t] * u * replay.x.k[t];
      replay.d.k[t] += replay.d_own[t] * u * replay.x.r[t];
      chunk_du += replay.d_own[t] * replay.x.r[t] * replay.x.k[t];
      if (flags.real() >> t & 1) chunk_dw += replay.d.w[t];
    }
    du += chunk_du;
    dw += chunk_dw;
  }

  __device__ void finish(const Gradients& gradients) const {
    write_sums<N>(gradients, threadIdx.x / N, 2, threadIdx.x % N, du, dw);
  }

  const Inputs& inputs;
  const Vector<N>& bonus = *reinterpret_cast<const Vector<N>*>(of_this_head(inputs.u, N));
  float du = 0.0f, dw = 0.0f;
};

}  // namespace
}  // namespace jax_rwkv::wkv6

namespace jax_rwkv {

cudaError_t Wkv6::recurrent_forward(const ForwardCall& call, cudaStream_t stream) {
  return launch_recurrent<wkv6::Recurrent>(call, stream);
}

cudaError_t Wkv6::recurrent_backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_recurrent<wkv6::Recurrent>(call, stream);
}

}  // namespace jax_rwkv

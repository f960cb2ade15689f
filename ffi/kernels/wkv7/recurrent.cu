// WKV-7 in float32; see matrix_state/recurrent.cuh. Given u = a^T S and z = b^T G for each token,
// the elements of S and G no longer interact.
#include "kernels/matrix_state/recurrent.cuh"
#include "kernels/wkv7/inputs.cuh"

namespace jax_rwkv::wkv7 {
namespace {

template <int N>
struct Recurrent {
  struct Slot {
    Keyed<FloatTile<N>> keyed;
    FloatTile<N> w, v;
  };
  struct BackwardSlot : Slot {
    FloatTile<N> dy, u, z;
  };
  struct Record {
    float state[N * N];
    FloatTile<N> u;  // Unwritten where tokens are padding.
  };

  __device__ void fetch(Slot& slot, const ChunkMover<N>& mover) const {
    fetch_inputs(slot, inputs, mover);
  }

  __device__ void fetch_backward(BackwardSlot& slot, const ChunkMover<N>& mover,
                                 const Record& record) const {
    fetch(slot, mover);
    mover.template for_pieces<float>([&](int piece) {
      ptx::copy_async(&slot.u.pieces[mover.row][piece], &record.u.pieces[mover.row][piece],
                      mover.real);
      slot.z.pieces[mover.row][piece] = {};  // Padding writes none.
    });
  }

  __device__ static void drain(const Gradients& gradients, Slot& slot, const ChunkMover<N>& mover) {
    drain_gradients(gradients, slot, mover);
  }

  __device__ static Quad advance(StatePatch<N>& state, Slot& slot, int t, Record* record) {
    const Quad u = state.read(vector(slot.keyed.a, t));
    if (record && state.leads()) quad(record->u, t, state.value_quad()) = u;
    state.scale(vector(slot.w, t));
    state.write(vector(slot.keyed.k, t), quad(slot.v, t, state.value_quad()));
    state.write(vector(slot.keyed.b, t), u);
    return state.read(vector(slot.keyed.r, t));
  }

  __device__ static Quad retreat(StatePatch<N>& g, BackwardSlot& slot, int t) {
    g.write(vector(slot.keyed.r, t), quad(slot.dy, t, g.value_quad()));
    const Quad z = g.read(vector(slot.keyed.b, t)), dv = g.read(vector(slot.keyed.k, t));
    g.scale(vector(slot.w, t));
    g.write(vector(slot.keyed.a, t), z);
    if (g.leads()) quad(slot.z, t, g.value_quad()) = z;
    return dv;
  }

  struct Column {
    template <class Visit>
    __device__ void beside(Slot& slot, int key, Visit visit) {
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

  struct Replay {
    // Takes one element of S forward and of G back. Returns G's element on entry.
    __device__ float element(BackwardSlot& slot, uint32_t resets, int value, float s, float g) {
      float before[kChunkTokens];
#pragma unroll
      for (int t = 0; t < kChunkTokens; ++t) {
        before[t] = resets >> t & 1 ? 0.0f : s;
        s = fmaf(x.b[t], slot.u.at(t, value),
                 fmaf(x.k[t], slot.v.at(t, value), x.w[t] * before[t]));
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

    Column x, d;
  };

  __device__ static void finish_chunk(Replay&, int, ChunkFlags) {}
  __device__ static void finish(const Gradients&) {}

  const Inputs& inputs;
};

}  // namespace
}  // namespace jax_rwkv::wkv7

namespace jax_rwkv {

cudaError_t Wkv7::recurrent_forward(const ForwardCall& call, cudaStream_t stream) {
  return launch_recurrent<wkv7::Recurrent>(call, stream);
}

cudaError_t Wkv7::recurrent_backward(const BackwardCall& call, cudaStream_t stream) {
  return launch_recurrent<wkv7::Recurrent>(call, stream);
}

}  // namespace jax_rwkv

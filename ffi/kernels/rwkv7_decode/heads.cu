// A token's gates, WKV-7 step, head norm, bonus and output gate.
//
// Work: a block per (row, head). Its first warp does what is per channel, two channels a lane.
//       With few rows, it first finishes the low-rank paths.
// Cost: bound by the state's bytes at many rows, and by latency at few.
#include "kernels/common/slots.cuh"
#include "kernels/matrix_state/state_patch.cuh"
#include "kernels/rwkv7_decode/paths.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

constexpr int N = kHeadSize, kOwned = N / 32, kWarps = kHeadWarps;
constexpr float kStrongestLogDecay = -0.60653066f, kSmallestSquaredNorm = 1e-24f;

struct Shared {
  Vector<N> r, k, v, a, b, y;
  Vector<N> parts[2][kWarps];  // Each warp's share of the two sums over keys.
  float paths[kPaths][kWarps][N];
  Vector<N> decay_less_one;  // Which keeps a weak decay accurate.
};

template <class T>
struct Channels {
  using Pair = Packed<T, kOwned>;

  __device__ Channels(const HeadsCall& call, int channel) {
    const auto get = [&](const void* vector) { return load<T, kOwned>(vector, channel); };
    w0 = get(call.w0), a0 = get(call.a0), v0 = get(call.v0), k_k = get(call.k_k);
    k_a = get(call.k_a), r_k = get(call.r_k), scale = get(call.scale), bias = get(call.bias);
  }

  __device__ void read(const HeadsCall& call, int index, int count) {
#pragma unroll
    for (int i = 0; i < kProjections; ++i) {
      const bool exists = i < count && (i != kBlend || call.v_first);
      projected[i] = exists ? load<T, kOwned>(call.projected[i], index) : Pair{};
    }
    v_first = call.v_first ? load<T, kOwned>(call.v_first, index) : projected[kValue];
  }

  __device__ void read_paths(const Shared& token) {
#pragma unroll
    for (int i = 0; i < kPaths; ++i) {
      projected[kDecay + i] = Pair::of([&](int c) {
        float sum = 0.0f;
#pragma unroll
        for (const auto& share : token.paths[i]) sum += share[kOwned * lane_index() + c];
        return sum;
      });
    }
  }

  __device__ void prepare(Shared& token) const {
    const auto& [r, k, v, decay, rates, gate, blend] = projected;
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) squares += k[i] * k_k[i] * k[i] * k_k[i];
    const float to_unit = rsqrtf(ptx::max_or_nan(warp_sum(squares), kSmallestSquaredNorm));
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const int c = kOwned * lane_index() + i;
      const float rate = sigmoid(a0[i] + rates[i]), direction = k[i] * k_k[i] * to_unit;
      token.r[c] = r[i];
      token.k[c] = k[i] * (1.0f + (rate - 1.0f) * k_a[i]);
      token.v[c] = v[i] + (v_first[i] - v[i]) * sigmoid(v0[i] + blend[i]);
      token.a[c] = -direction;
      token.b[c] = direction * rate;
      token.decay_less_one[c] = expm1f(kStrongestLogDecay * sigmoid(w0[i] + decay[i]));
    }
  }

  __device__ Packed<float, kOwned> output(const Shared& token, float epsilon) const {
    const int first = kOwned * lane_index();
    const auto sum_of = [&](auto term) { return warp_sum(term(0) + term(1)); };
    const float score =
        sum_of([&](int i) { return token.r[first + i] * token.k[first + i] * r_k[i]; });
    const float mean = sum_of([&](int i) { return token.y[first + i]; }) / N;
    const auto centred = [&](int i) { return token.y[first + i] - mean; };
    const float factor =
        rsqrtf(sum_of([&](int i) { return centred(i) * centred(i); }) / N + epsilon);
    return Packed<float, kOwned>::of([&](int i) {
      return (centred(i) * factor * scale[i] + bias[i] + score * token.v[first + i]) *
             projected[kGate][i];
    });
  }

  Pair w0, a0, v0, k_k, k_a, r_k, scale, bias, projected[kProjections], v_first;
};

// A thread's 4 values of every eighth key of a state, so that a warp's accesses are contiguous.
class StatePart {
 public:
  __device__ explicit StatePart(const float* matrix) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      quads_[i] = matrix ? reinterpret_cast<const Quad*>(matrix + N * key(i))[values()] : Quad{};
    }
  }

  // The whole block takes weights^T S.
  __device__ Quad read(const Vector<N>& weights, Vector<N> (&parts)[kWarps]) const {
    Quad sum{};
#pragma unroll
    for (int i = 0; i < kKeys; ++i) sum = add_scaled(sum, weights[key(i)], quads_[i]);
#pragma unroll
    for (float& x : sum.at) x += __shfl_xor_sync(kWholeWarp, x, kQuads);
    if (lane_index() < kQuads) parts[warp_index()].quads[values()] = sum;
    __syncthreads();
    sum = parts[0](values());
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) sum = add_scaled(sum, 1.0f, parts[warp](values()));
    return sum;
  }

  // Leaves the output in `token.y`, for the first warp.
  __device__ void advance(Shared& token, float* matrix) {
    const Quad removed = read(token.a, token.parts[0]), v = token.v(values());
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      Quad& s = quads_[i];
      s = add_scaled(s, token.decay_less_one[key(i)], s);
      s = add_scaled(add_scaled(s, token.b[key(i)], removed), token.k[key(i)], v);
      if (matrix) reinterpret_cast<Quad*>(matrix + N * key(i))[values()] = s;
    }
    const Quad y = read(token.r, token.parts[1]);
    if (threadIdx.x < kQuads) token.y.quads[values()] = y;
    __syncwarp();
  }

 private:
  static constexpr int kQuads = N / 4, kKeysAtOnce = 32 * kWarps / kQuads, kKeys = N / kKeysAtOnce;

  __device__ static int values() { return threadIdx.x % kQuads; }
  __device__ static int key(int i) { return kKeysAtOnce * i + threadIdx.x / kQuads; }

  Quad quads_[kKeys];
};

template <class T, bool kFinishesPaths>
__global__ void __launch_bounds__(32 * kWarps, kFinishesPaths ? 1 : 6)
    heads_kernel(const __grid_constant__ HeadsCall call) {
  Shared& token = *static_cast<Shared*>(ptx::dynamic_shared_memory());
  PathTile* const tiles = reinterpret_cast<PathTile*>(&token + 1);
  const int heads = call.width / N, row = blockIdx.x / heads, head = blockIdx.x % heads;
  const int channel = head * N + kOwned * lane_index();
  const bool leads = warp_index() == 0;
  ptx::release_next_kernel();

  const int64_t slot = slot_of(call.slots, row);
  float* matrix = slot == kIdle ? nullptr : call.state + (slot * heads + head) * N * N;
  StatePart state(is_reset(call.slots, row) ? nullptr : matrix);
  Channels<T> own(call, channel);
  const auto factors = Factors<kOwned>::of(call.output, channel);
  if (kFinishesPaths) fetch_paths(call, head, tiles);
  ptx::wait_for_previous_kernel();

  if (leads) own.read(call, row * call.width + channel, kFinishesPaths ? kDecay : kProjections);
  if (kFinishesPaths) {
    finish_paths<T>(call, row, tiles, token.paths);
    __syncthreads();
    own.read_paths(token);
  }
  if (leads) own.prepare(token);
  __syncthreads();
  state.advance(token, matrix);

  if (!leads) return;
  const auto output = own.output(token, call.epsilon);
  put<T>(call.output, factors, row, head, channel, call.width, [&](int i) { return output[i]; });
}

}  // namespace

bool paths_fit(const Matrix* up, int bytes) {
  bytes -= sizeof(Shared);
  for (int i = 0; i < kPaths; ++i) {
    bytes -= tiles_of(up[i]) * sizeof(PathTile);
    if (bytes < 0 || up[i].inputs > kMaxPathRank) return false;
  }
  return true;
}

cudaError_t heads(const HeadsCall& call, cudaStream_t stream) {
  int tiles = 0;
  for (const Path& path : call.paths) tiles += tiles_of(path.up);
  return with_16_bit_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    return launch_in_chain(tiles ? heads_kernel<T, true> : heads_kernel<T, false>,
                           call.rows * call.width / N, 32 * kWarps,
                           sizeof(Shared) + tiles * sizeof(PathTile), stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode

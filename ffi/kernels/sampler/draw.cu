// Work: a block takes a row. It reads the pools once, and keeps the scores in shared memory for the
// passes that follow; those that do not fit go to scratch memory.
// Cost: bound by memory without top-k and top-p, and by their eleven passes each with them.
#include <cfloat>
#include <climits>
#include <cstring>

#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/sampler/launch.h"

namespace jax_rwkv::sampler {
namespace {

constexpr int kMostThreads = 1024, kBitsPerPass = 3, kBounds = (1 << kBitsPerPass) - 1;
constexpr float kLargestScore = 1e38f;

__device__ uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// What a block reduces. `add` gives the same on both sides of an exchange between lanes.
struct Best {
  __device__ void add(const Best& other) {
    if (other.score > score || (other.score == score && other.place < place)) *this = other;
  }

  float score = -INFINITY;
  int place = INT_MAX;
};

template <int kCount>
struct Sums {
  __device__ void add(const Sums& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] += other.at[i];
  }

  float at[kCount] = {};
};

template <class T>
__device__ T over_warp(T own) {
#pragma unroll
  for (int bit = 16; bit; bit /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &own, sizeof own);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(kWholeWarp, word, bit);
    T other;
    memcpy(static_cast<void*>(&other), words, sizeof other);
    own.add(other);
  }
  return own;
}

struct alignas(16) Shared {
  Sums<kBounds> by_warp[kMostThreads / 32];  // The scores follow.
};

__device__ Shared& shared() { return *static_cast<Shared*>(ptx::dynamic_shared_memory()); }

template <class T>
__device__ T over_block(T own) {
  T* by_warp = reinterpret_cast<T*>(shared().by_warp);
  own = over_warp(own);
  __syncthreads();
  if (lane_index() == 0) by_warp[warp_index()] = own;
  __syncthreads();
  return over_warp(lane_index() < int(blockDim.x / 32) ? by_warp[lane_index()] : T{});
}

// A row's scores, after the bans and penalties.
template <int kWidth>
struct Scores {
  using Vector = Packed<float, kWidth>;

  __device__ float* near() const { return reinterpret_cast<float*>(&shared() + 1); }
  __device__ float gap(int i) const { return fabsf(best - (i < kept ? near()[i] : far[i])); }

  // Gives `visit` the gaps, kWidth at a time.
  template <class Visit>
  __device__ void for_each_vector(Visit visit) const {
    const auto pass = [&](const float* scores, int first, int end) {
#pragma unroll 2
      for (int i = first + threadIdx.x * kWidth; i < end; i += blockDim.x * kWidth) {
        const Vector x = Vector::load(scores + i);
        visit(Vector::of([&](int e) { return fabsf(best - x[e]); }));
      }
    };
    pass(near(), 0, kept);
    pass(far, kept, length);
  }

  // As `_widest_gap`. A pass weighs only the gaps that are still in question, which soon are few.
  template <class Weigh>
  __device__ uint32_t widest_gap(Weigh weigh, float limit) const {
    uint32_t found = 0;
    float settled = 0.0f;  // The weight of the gaps below `found`.
    for (int next = 31 - kBitsPerPass; next > -kBitsPerPass; next -= kBitsPerPass) {
      const uint32_t step = 1u << max(next, 0);
      Sums<kBounds> below;
      for_each_vector([&](const Vector& gaps) {
        uint32_t nearest = UINT_MAX;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) nearest = min(nearest, bits_of(gaps[e]) - found);
        if (nearest >= kBounds * step) return;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          const float weight = weigh(gaps[e]);
#pragma unroll
          for (int i = 0; i < kBounds; ++i) {
            if (bits_of(gaps[e]) - found < (i + 1) * step) below.at[i] += weight;
          }
        }
      });
      below = over_block(below);
      const float before = settled;
#pragma unroll
      for (const float sum : below.at) {
        if (before + sum < limit) found += step, settled = before + sum;
      }
    }
    return found;
  }

  float* far;
  int length, kept;
  float best;
};

// The bits of the widest gap that top-k and top-p keep.
template <int kWidth>
__device__ uint32_t truncate(const DrawCall& call, int slot, const Scores<kWidth>& scores) {
  const float top_k = call.top_k[slot], top_p = call.top_p[slot];
  uint32_t widest = UINT_MAX;
  if (top_k < call.vocabulary) widest = scores.widest_gap([](float) { return 1.0f; }, top_k);
  if (top_p >= 1.0f) return widest;
  const bool is_official = call.official_order[slot];
  const uint32_t candidates = is_official ? UINT_MAX : widest;
  const float scale = -kLog2E / (is_official ? 1.0f : call.temperature[slot]);
  const auto weigh = [&](float gap) {
    return bits_of(gap) <= candidates ? ptx::exp2(gap * scale) : 0.0f;
  };
  Sums<1> total;
  scores.for_each_vector([&](const auto& gaps) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) total.at[0] += weigh(gaps[e]);
  });
  return min(widest, scores.widest_gap(weigh, top_p * over_block(total).at[0]));
}

// As `_categorical`: a group, of which each warp weighs some, then a token in it.
template <int kWidth>
__device__ int categorical(const DrawCall& call, const Scores<kWidth>& scores, uint32_t widest,
                           float temperature) {
  const int row = blockIdx.x, size = call.group_size;
  const float scale = -1.0f / temperature;
  const auto score = [&](int i) {
    const float gap = i < call.vocabulary ? scores.gap(i) : INFINITY;
    return bits_of(gap) <= widest ? gap * scale : -INFINITY;
  };
  Best group, token;
  for (int g = warp_index(); g < call.groups; g += blockDim.x / 32) {
    const float noise = call.group_noise[int64_t{row} * call.groups + g];
    Sums<1> weight;
#pragma unroll 8
    for (int i = lane_index(); i < size; i += 32) {
      weight.at[0] += ptx::exp2(score(g * size + i) * kLog2E);
    }
    group.add({logf(over_warp(weight).at[0]) + noise, g});
  }
  const int first = over_block(group).place * size;
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    token.add({score(first + i) + call.token_noise[int64_t{row} * size + i], first + i});
  }
  return over_block(token).place;
}

// The largest logit, and the sum of exp(logit - largest). One that is not finite makes that NaN.
struct Norm {
  __device__ void add(const Norm& other) {
    const bool is_mine = largest >= other.largest;
    const Norm high = is_mine ? *this : other, low = is_mine ? other : *this;
    *this = {high.largest, high.sum + low.sum * ptx::exp2((low.largest - high.largest) * kLog2E)};
  }

  float largest = -FLT_MAX, sum = 0.0f;
};

template <int kWidth>
__global__ void __launch_bounds__(kMostThreads) draw_kernel(const DrawCall call, int kept) {
  using Vector = Packed<float, kWidth>;
  struct alignas(kWidth) Bans {
    uint8_t at[kWidth];
  };
  const int row = blockIdx.x, slot = call.slots[row], length = call.vocabulary;
  const auto finish = [&](int token, float log_probability, bool finite) {
    if (threadIdx.x) return;
    call.tokens[row] = token;
    call.log_probabilities[row] = log_probability;
    call.finite[row] = finite;
  };
  if (slot < 0 || slot >= call.size) return finish(0, 0.0f, true);
  const int64_t start = int64_t{slot} * length;
  const float* __restrict__ logits = call.logits + start;
  const uint8_t* __restrict__ banned = call.banned + start;
  float* __restrict__ counts = call.counts + start;
  const float presence = call.presence_penalty[slot], frequency = call.frequency_penalty[slot];
  const float decay = call.penalty_decay[slot], temperature = call.temperature[slot];
  Scores<kWidth> scores{call.scratch + int64_t{row} * length, length, kept};

  constexpr int kVectors = 4;  // A thread loads that many at once.
  const int stride = blockDim.x * kWidth;
  Best best;
  Norm norm;
  for (int first = threadIdx.x * kWidth; first < length; first += kVectors * stride) {
    Vector all_logits[kVectors], all_counts[kVectors];
    Bans all_bans[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int i = first + v * stride < length ? first + v * stride : first;
      all_logits[v] = Vector::load(logits + i);
      all_counts[v] = Vector::load(counts + i);
      all_bans[v] = *reinterpret_cast<const Bans*>(banned + i);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int i = first + v * stride;
      if (i >= length) break;
      Vector own;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        float score = all_logits[v][e];
        norm.add({score, 1.0f + 0.0f * score});
        if (const float count = all_counts[v][e]; count > 0.0f) {
          score -= presence + count * frequency;
          counts[i + e] = fmaxf(count * decay, FLT_MIN);
        }
        score = fminf(fmaxf(score, -kLargestScore), kLargestScore);
        own.words[e] = all_bans[v].at[e] ? -INFINITY : score;
        if (own[e] > best.score) best = {own[e], i + e};
      }
      own.store((i < kept ? scores.near() : scores.far) + i);
    }
  }
  best = over_block(best);
  norm = over_block(norm);
  if (!(norm.sum < INFINITY)) return finish(0, NAN, false);

  int token = best.place;
  scores.best = best.score;
  if (temperature > 0.0f) {
    token = categorical(call, scores, truncate(call, slot, scores), temperature);
  }
  token = min(token, length - 1);  // Were all tokens banned, there would be no best.
  if (threadIdx.x == 0) counts[token] += 1.0f;
  finish(token, (logits[token] - norm.largest) - logf(norm.sum), true);
}

}  // namespace

cudaError_t draw(const DrawCall& call, cudaStream_t stream) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const int room = (device.shared_bytes_per_block - sizeof(Shared)) / sizeof(float) / 4 * 4;
  const int kept = std::min(call.vocabulary, room);
  const bool is_aligned = call.vocabulary % 4 == 0;
  const int threads = threads_for(ceil_div(call.vocabulary, 4), kMostThreads);
  return launch(is_aligned ? draw_kernel<4> : draw_kernel<1>, call.rows, threads,
                sizeof(Shared) + kept * sizeof(float), stream, call, kept);
}

}  // namespace jax_rwkv::sampler

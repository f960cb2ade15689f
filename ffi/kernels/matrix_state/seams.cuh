// A short cut to the state between two segments, for a state that forgets.
//
// If the last tokens of a segment decay every channel below float32's resolution, they alone give
// its exit state. That is only a guess, since what came earlier may be NaN, or huge, or may have
// grown. So the pass checks each guess against the state that it really reaches there, and a head
// with a wrong one runs again in one piece.
#pragma once

#include "kernels/matrix_state/sweep.cuh"

namespace jax_rwkv {

// Whether a sweep's rule takes the short cut. It then has log_decay(inputs, offset, channel).
template <class Rule>
constexpr bool kGuessesSeams = false;

constexpr float kForgottenLogDecay = -17.0f;

// How many of the chunks from `first` to before `end`, counted from where a pass leaves them, have
// a reset or forget what came earlier. All, if none do. The whole block calls it.
template <Direction kDirection, class Rule, int N>
__device__ inline int count_remembered(const HeadSequence<N>& sequence, const Inputs& inputs,
                                       int first, int end) {
  constexpr int kRoundChunks = 8, kOwnTokens = kChunkTokens / 2;
  // Two lanes share a channel.
  const int channel = threadIdx.x / 2, first_row = threadIdx.x % 2 * kOwnTokens;
  const int chunks = end - first;
  float own_sum = 0.0f;
  bool promising = true;
  int seen = kRoundChunks;
  for (; seen < chunks; seen += kRoundChunks) {
    const int start = kDirection == kForward ? end - seen : first + seen - kRoundChunks;
    const ChunkFlags flags = sequence.flags(start + lane_index() % kRoundChunks);
    if (__any_sync(kWholeWarp, flags.resets())) break;
    if (!promising) continue;
    const auto of_token = [&](int token) {
      return Rule::log_decay(inputs, sequence.offset(token), channel);
    };
    const float* w = of_token(start * kChunkTokens + first_row);
    const auto stride = of_token(1) - of_token(0);
#pragma unroll 4
    for (int c = 0; c < kRoundChunks; ++c, w += kOwnTokens * stride) {
      const uint32_t rows = __shfl_sync(kWholeWarp, flags.real(), c) >> first_row;
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i, w += stride) own_sum += rows >> i & 1 ? __ldg(w) : 0.0f;
    }
    const float sum = own_sum + __shfl_xor_sync(kWholeWarp, own_sum, 1);
    if (!__any_sync(kWholeWarp, sum > kForgottenLogDecay)) break;
    // If the segment is too short at this rate, only its resets are worth reading.
    promising = !__any_sync(kWholeWarp, sum * chunks > kForgottenLogDecay * seen);
  }

  int* of_warps = static_cast<int*>(ptx::dynamic_shared_memory());
  if (lane_index() == 0) of_warps[warp_index()] = min(seen, chunks);
  __syncthreads();
  int most = 0;
  for (int warp = 0; warp < kSlices<N>; ++warp) most = max(most, of_warps[warp]);
  __syncthreads();
  return most;
}

template <int N>
class Seam {
 public:
  // Each head has `count` seams, in the order in which the pass reaches them.
  __device__ static Seam& of_head(const Sequences& all, int count, int turn) {
    return of_this_head(static_cast<Seam*>(all.seams), count)[turn];
  }

  __device__ void record(ValueRows<N>& state, bool is_guess) {
    digests_[threadIdx.x] = digest(state);
    if (lane_index() == 0) verdicts_[warp_index()] = is_guess ? kGuessed : kRight;
  }

  // The two ways to a state round differently, so they agree to a few 16-bit steps at best.
  __device__ void check(ValueRows<N>& reached) {
    constexpr float kTolerance = 0x1p-7f;
    const float own = digest(reached);
    const float excess =
        sum_over_lanes<32>(fabsf(own - digests_[threadIdx.x]) - kTolerance * fabsf(own));
    Verdict& verdict = verdicts_[warp_index()];
    if (lane_index() == 0 && verdict == kGuessed) verdict = excess <= 0.0f ? kRight : kWrong;
  }

  __device__ bool is_wrong() const {
    return __any_sync(kWholeWarp, verdicts_[lane_index() % kSlices<N>] == kWrong);
  }

 private:
  enum Verdict { kRight, kGuessed, kWrong };

  // A sum of the thread's elements with irregular weights.
  __device__ static float digest(ValueRows<N>& state) {
    float sum = 0.0f;
    int index = 0;
    state.for_elements([&](float x, int, int) { sum += x * (++index * 41 % 67 - 33.5f); });
    return sum;
  }

  float digests_[2 * N];
  Verdict verdicts_[kSlices<N>];
};
static_assert(sizeof(Seam<128>) == sizeof(float) * seam_words(128));

// A pass calls this with the state on exit from its segment.
template <Direction kDirection, class Rule, int N>
__device__ inline void check_seam(const Sequences& all, ValueRows<N>& state) {
  if constexpr (kGuessesSeams<Rule>) {
    const int count = gridDim.y - 1;
    const int turn = kDirection == kForward ? blockIdx.y : count - blockIdx.y;
    if (turn < count) Seam<N>::of_head(all, count, turn).check(state);
  }
}

// Whether this launch of a pass is the second, after one that checked seams, and has nothing to do.
template <class Rule>
__device__ inline bool all_seams_hold(const Sequences& all, int checked_seams) {
  if (!kGuessesSeams<Rule> || checked_seams == 0) return false;
  bool wrong = false;
#pragma unroll 1
  for (int turn = 0; turn < checked_seams; ++turn) {
    wrong |= Seam<Rule::kHeadSize>::of_head(all, checked_seams, turn).is_wrong();
  }
  return !wrong;
}

}  // namespace jax_rwkv

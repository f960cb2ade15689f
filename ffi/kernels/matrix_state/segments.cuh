// Splitting time, for batches with too few heads to fill the device.
//
// A segment of a sequence acts on the state as S -> P S + Q. One kernel finds P and Q for all
// segments at once, and a second chains them into each segment's entry state; the pass itself then
// runs on all segments at once. The state's gradient goes the same way, from the end.
//
// These matrices need no memory of their own: they wait in the segment's part of a 16-bit result,
// which the pass overwrites only after it has read them.
#pragma once

#include <cmath>

#include "kernels/matrix_state/seams.cuh"

namespace jax_rwkv {

// Segments are whole numbers of these, and so of spans.
constexpr int kSegmentUnitTokens = 64;

template <Direction kDirection>
int count_segments(const Sequences& all, int resident_blocks) {
  // P and Q take the room of 4 N tokens, and the last unit may be nearly empty.
  const int least_units = 4 * all.head_size / kSegmentUnitTokens + 1;
  const int units = (all.time + kSegmentUnitTokens - 1) / kSegmentUnitTokens;
  // Chaining a segment takes about as long as two chunks do, hence the root.
  const int balanced = std::sqrt(all.time / kChunkTokens);
  const int count =
      std::min<int64_t>({resident_blocks / (all.batch * all.heads), units / least_units, balanced});
  // Summaries cost about one forward pass, or a third of a backward pass.
  constexpr int kLeastThatPays = kDirection == kForward ? 4 : 2;
  return count >= kLeastThatPays ? count : 1;
}

enum Stashed { kOffset, kTransition, kEntry = kOffset };  // Q, P, and the entry state in Q's place.

template <int N>
class Segment {
 public:
  __device__ Segment(const HeadSequence<N>& sequence, int index, int count)
      : first(bound(sequence, index, count)),
        end(bound(sequence, index + 1, count)),
        sequence_(sequence),
        alone_(count == 1) {}

  __device__ float& stashed(void* stash, Stashed matrix, int row, int column) const {
    const int token = first * kChunkTokens + 2 * (matrix * N + row) + column / (N / 2);
    uint16_t* start = static_cast<uint16_t*>(stash) + sequence_.offset(token);
    return reinterpret_cast<float*>(start)[column % (N / 2)];
  }

  // `initial` is the state on entry to the whole sequence.
  __device__ void read_entry(ValueRows<N>& state, const float* initial, void* stash) const {
    if (alone_) return state.read(initial);
    state.for_elements(
        [&](float& x, int key, int value) { x = stashed(stash, kEntry, key, value); });
  }

  const int first, end;  // Chunks.

 private:
  __device__ static int bound(const HeadSequence<N>& sequence, int index, int count) {
    const int unit = int64_t{index} * sequence.count(kSegmentUnitTokens) / count;
    return min(unit * (kSegmentUnitTokens / kChunkTokens),
               sequence.count(kSpanChunks<N> * kChunkTokens) * kSpanChunks<N>);
  }

  const HeadSequence<N>& sequence_;
  const bool alone_;
};

struct Split {
  // The segment that a pass reaches at `turn`.
  __device__ int index(Direction direction, int turn) const {
    return direction == kForward ? turn : segments - 1 - turn;
  }

  Sequences sequences;
  int segments;
  const float* initial;  // Null for zeros.
  void* stash;
};

// In a long segment P usually decays to nothing, and then needs no more work.
constexpr int kFadeCheckChunks = 16;
constexpr float kFaded = 1e-30f;

template <int N>
__device__ inline bool clear_if_faded(ValueRows<N>& rows) {
  bool remains = false;
  rows.for_elements([&](float x, int, int) { remains |= !(fabsf(x) < kFaded); });
  if (__any_sync(kWholeWarp, remains)) return false;
  rows = {};
  return true;
}

// Q is the state after a segment that starts empty. P is what becomes of the identity if nothing is
// written. Going backward, dY takes V's place among the inputs. A rule with kSummarises advances
// both in one go.
template <Direction kDirection, class Rule>
__global__ void __launch_bounds__(2 * Rule::kHeadSize, 1)
    summary_kernel(const Split split, const Inputs inputs, const Pipeline pipeline) {
  constexpr int N = Rule::kHeadSize;
  const HeadSequence<N> sequence(split.sequences);
  const Segment<N> segment(sequence, split.index(kDirection, blockIdx.y), split.segments);
  int first = segment.first, end = segment.end;
  if constexpr (kGuessesSeams<Rule>) {
    const int remembered = count_remembered<kDirection, Rule>(sequence, inputs, first, end);
    kDirection == kForward ? first = end - remembered : end = first + remembered;
  }
  const bool is_guess = end - first < segment.end - segment.first;
  ValueRows<N> both[2]{}, &offset = both[kOffset], &transition = both[kTransition];
  transition.for_elements([&](float& x, int row, int column) { x = !is_guess && row == column; });
  bool faded = is_guess;
  const auto advance = [&](typename Rule::Slot& slot, int chunk) {
    const Fragment given = load_transposed<kLeft>(slot.v, warp_index());
    if constexpr (Rule::kSummarises) {
      if (!faded && chunk % kFadeCheckChunks == 0) faded = clear_if_faded(transition);
      if (faded) {
        Rule::template advance<kDirection>(offset, slot, given);
      } else {
        Rule::template summarise<kDirection>(both, slot, given);
      }
    } else {
      Rule::template advance<kDirection>(offset, slot, given);
      Rule::template advance<kDirection>(transition, slot, {});
    }
  };
  sweep<kDirection, Rule>(sequence, first, end, pipeline, inputs, advance,
                          [](auto&, const auto&) {});
  const auto stash = [&](ValueRows<N>& rows, Stashed matrix) {
    rows.for_elements([&](float x, int row, int column) {
      segment.stashed(split.stash, matrix, row, column) = x;
    });
  };
  stash(offset, kOffset);
  stash(transition, kTransition);
  if constexpr (kGuessesSeams<Rule>) {
    Seam<N>::of_head(split.sequences, gridDim.y, blockIdx.y).record(offset, is_guess);
  }
}

// Block y takes 16 values of a head's state through the segments; a thread, 4 of them for one key.
template <int N>
__global__ void __launch_bounds__(4 * N)
    chain_kernel(const Split split, const Direction direction) {
  auto* entry = static_cast<Quad(*)[4]>(ptx::dynamic_shared_memory());
  const HeadSequence<N> sequence(split.sequences);
  const int key = threadIdx.x / 4, quad = threadIdx.x % 4;
  const int value = kFragmentSize * blockIdx.y + 4 * quad;
  const float* initial = of_this_head(split.initial, N * N);
  Quad state = initial ? reinterpret_cast<const Quad&>(initial[key * N + value]) : Quad{};

  for (int turn = 0;; ++turn) {
    const Segment<N> segment(sequence, split.index(direction, turn), split.segments);
    const auto stashed = [&](Stashed matrix, int column) -> Quad& {
      return reinterpret_cast<Quad&>(segment.stashed(split.stash, matrix, key, column));
    };
    if (turn + 1 == split.segments) {
      stashed(kEntry, value) = state;
      return;
    }
    Quad next = stashed(kOffset, value);
    entry[key][quad] = state;
    __syncthreads();
#pragma unroll
    for (int from = 0; from < N; from += 4) {
      const Quad weights = stashed(kTransition, from);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Quad source = entry[from + i][quad];
        // A reset or padding gives exact zeros, which must stop a NaN.
        if (weights.at[i] == 0.0f) continue;
#pragma unroll
        for (int e = 0; e < 4; ++e) next.at[e] += weights.at[i] * source.at[e];
      }
    }
    stashed(kEntry, value) = state;
    state = next;
    __syncthreads();
  }
}

// Leaves each segment's entry state in the stash, unless there is only one segment.
template <Direction kDirection, class Rule>
cudaError_t find_entry_states(const Split& split, const Inputs& inputs, const Device& device,
                              cudaStream_t stream) {
  if (split.segments == 1) return cudaSuccess;
  constexpr int N = Rule::kHeadSize;
  const Pipeline pipeline = Pipeline::of<Rule>(device);
  if (const cudaError_t status =
          launch(summary_kernel<kDirection, Rule>, head_grid(split.sequences, split.segments - 1),
                 2 * N, pipeline.shared_bytes, stream, split, inputs, pipeline)) {
    return status;
  }
  return launch(chain_kernel<N>, head_grid(split.sequences, kSlices<N>), 4 * N,
                shared_bytes<Quad[N][4]>(), stream, split, kDirection);
}

// Launches `pass(grid, checked_seams)` on the segments, and again for heads with a wrong seam.
template <Direction kDirection, class Rule, class Pass>
cudaError_t launch_in_segments(const Split& split, const Inputs& inputs, const Device& device,
                               cudaStream_t stream, Pass pass) {
  cudaError_t status = find_entry_states<kDirection, Rule>(split, inputs, device, stream);
  if (!status) status = pass(head_grid(split.sequences, split.segments), 0);
  if (status || !kGuessesSeams<Rule> || split.segments == 1) return status;
  return pass(head_grid(split.sequences), split.segments - 1);
}

}  // namespace jax_rwkv

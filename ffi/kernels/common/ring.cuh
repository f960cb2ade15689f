// A block's [128, kWidth] of left right^T on Hopper, through a ring of boxes in shared memory.
//
// One warp starts the copies, and two warpgroups multiply, each 64 of the left side's rows. Two
// blocks may share the right side: each then copies half of it to both.
#pragma once

#include "kernels/common/fragments.cuh"
#include "kernels/common/hopper.cuh"

namespace jax_rwkv::hopper {

constexpr int kMultiplyingWarps = 8, kLeftRows = 2 * kBoxSize;

// A warp's way round a ring.
struct Turn {
  int stage, lap;
};

template <class T, int kWidth, Inputs kLeft, Inputs kRight, int kStages, int kBlocks>
class Ring {
 public:
  using Sums = float[kWidth / 2];

  // All threads of the cluster call this first.
  __device__ static Ring& start() {
    Ring& ring = *static_cast<Ring*>(shared_memory_for_boxes());
    if (threadIdx.x < kStages) {
      ring.filled_[threadIdx.x].start(1);
      ring.emptied_[threadIdx.x].start(kBlocks * kMultiplyingWarps);
    }
    sync();
    return ring;
  }

  // And this last: a block must outlive what the other sends it.
  __device__ static void sync() { kBlocks > 1 ? sync_cluster() : __syncthreads(); }

  __device__ static Turn after(Turn turn) {
    return turn.stage + 1 < kStages ? Turn{turn.stage + 1, turn.lap} : Turn{0, turn.lap ^ 1};
  }

  // The copying warp calls this, then `fetch_right`, for each turn. `first` is a row of the side.
  __device__ void fetch_left(Turn turn, const BoxMap& from, int first, int input, Reuse reuse) {
    emptied_[turn.stage].wait(turn.lap ^ 1);
    if (lane_index() != 0) return;
    filled_[turn.stage].arrive_expecting(sizeof(Stage));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      fetch<kLeft, 1>(turn, stages_[turn.stage].left, i, from, first, input, reuse);
    }
  }

  __device__ void fetch_right(Turn turn, const BoxMap& from, int first, int input) {
    if (lane_index() != 0) return;
#pragma unroll
    for (int i = 0; i < kWidth / kBoxSize; i += kBlocks) {
      fetch<kRight, kBlocks>(turn, stages_[turn.stage].right, i + block_in_cluster(), from, first,
                             input, Reuse::kLikely);
    }
  }

  // A multiplying warp starts on a turn's inputs, and frees the turn before unless it `is_first`.
  __device__ void multiply(Turn& turn, Sums& sums, bool is_first) {
    filled_[turn.stage].wait(turn.lap);
    Stage& stage = stages_[turn.stage];
    start_product<T, kWidth, kLeft, kRight>(sums, stage.left[warp_index() / 4], stage.right,
                                            !is_first);
    finish_earlier_products();
    if (!is_first) free_before(turn);
    turn = after(turn);
  }

  // In place of `multiply`, for a warpgroup that has no rows.
  __device__ void skip(Turn& turn) {
    filled_[turn.stage].wait(turn.lap);
    free_before(turn = after(turn));
  }

  __device__ void finish(Turn turn, Sums& sums) {
    finish_products(sums);
    free_before(turn);
  }

 private:
  struct Stage {
    Box left[2], right[kWidth / kBoxSize];
  };

  template <Inputs kInputs, int kReceivers>
  __device__ void fetch(Turn turn, Box* boxes, int i, const BoxMap& from, int first, int input,
                        Reuse reuse) {
    const int own = first + i * kBoxSize;
    copy_box<kReceivers>(boxes[i], from, kInputs == kAlongLines ? own : input,
                         kInputs == kAlongLines ? input : own, filled_[turn.stage], reuse);
  }

  __device__ void free_before(Turn turn) {
    const int stage = (turn.stage ? turn.stage : kStages) - 1;
    if (lane_index() < kBlocks) emptied_[stage].arrive_in(lane_index());
  }

  Stage stages_[kStages];
  Barrier filled_[kStages], emptied_[kStages];
};

}  // namespace jax_rwkv::hopper

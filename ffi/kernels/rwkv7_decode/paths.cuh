// The second products of the low-rank paths, for one head of one row. Four warps share them.
#pragma once

#include "kernels/common/tiles.cuh"
#include "kernels/rwkv7_decode/input.cuh"

namespace jax_rwkv::rwkv7_decode {

constexpr int kHeadWarps = 4;

// 16 of a path's ranks.
struct PathTile {
  HalfTile<kHeadSize> weights;
  uint16_t hidden[kFragmentSize];
};

__host__ __device__ inline int tiles_of(const Matrix& up) {
  return ceil_div(up.inputs, kFragmentSize);
}

// Calls visit(index, path, its tiles). The first block's blend has none.
template <class Visit>
__device__ inline void for_paths(const HeadsCall& call, PathTile* tiles, Visit visit) {
#pragma unroll
  for (int i = 0; i < kPaths; tiles += tiles_of(call.paths[i++].up)) visit(i, call.paths[i], tiles);
}

__device__ inline void fetch_paths(const HeadsCall& call, int head, PathTile* all) {
  const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
  for_paths(call, all, [&](int, const Path& path, PathTile* tile) {
    const auto* from = static_cast<const uint16_t*>(path.up.values) + head * kHeadSize + 8 * piece;
    for (int first = 0; first < path.up.inputs; first += kFragmentSize, ++tile) {
      const bool exists = first + line < path.up.inputs;
      ptx::copy_streaming(&tile->weights.piece(line, piece),
                          from + exists * (first + line) * call.width, exists);
    }
  });
  ptx::commit_copies();
}

// Each warp leaves its share of each path's sums, for after a barrier.
template <class T>
__device__ inline void finish_paths(const HeadsCall& call, int row, PathTile* all,
                                    float (&results)[kPaths][kHeadWarps][kHeadSize]) {
  using Floats = Packed<float, kMaxPathRank / (2 * kHeadSize)>;
  const int own = kMaxPathRank / (2 * kHeadSize) * threadIdx.x;
  Floats sums[kPaths][kPathSplits] = {};
  for_paths(call, all, [&](int i, const Path& path, PathTile*) {
#pragma unroll
    for (int split = 0; split < kPathSplits; ++split) {
      const int index = (split * call.rows + row) * path.up.inputs + own;
      if (own < path.up.inputs) sums[i][split] = Floats::load(path.partial_sums + index);
    }
  });
  for_paths(call, all, [&](int i, const Path& path, PathTile* tiles) {
    static_assert(kPathSplits == 2);
    if (own >= kFragmentSize * tiles_of(path.up)) return;
    Packed<T, 4>::of([&](int c) {
      return activate(path.activation, sums[i][0][c] + sums[i][1][c]);
    }).store(reinterpret_cast<T*>(tiles[own / kFragmentSize].hidden + own % kFragmentSize));
  });
  ptx::wait_for_copies<0>();
  __syncthreads();

  for_paths(call, all, [&](int i, const Path& path, PathTile* tiles) {
    float sums[kSlices<kHeadSize>][4] = {};
#pragma unroll 1
    for (int t = warp_index(); t < tiles_of(path.up); t += kHeadWarps) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(tiles[t].hidden) + lane_index() % 4;
      const uint32_t near = pairs[0], far = pairs[4];
      Fragment weights[kSlices<kHeadSize>];
#pragma unroll
      for (int s = 0; s < kSlices<kHeadSize>; ++s)
        weights[s] = load_transposed<kLeft>(tiles[t].weights, s);
      constexpr auto mma = kIsBFloat16<T> ? ptx::mma : ptx::mma_float16;
#pragma unroll
      for (int s = 0; s < kSlices<kHeadSize>; ++s) mma(sums[s], weights[s].pair, near, far);
    }
    if (lane_index() % 4) return;
#pragma unroll
    for (int e = 0; e < kHeadSize / 8; ++e)
      results[i][warp_index()][8 * e + lane_index() / 4] = sums[e / 2][e % 2 * 2];
  });
}

}  // namespace jax_rwkv::rwkv7_decode

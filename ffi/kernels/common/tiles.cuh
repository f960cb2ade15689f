// Matrices in shared memory, and their way to and from a warp's fragments.
#pragma once

#include "kernels/common/fragments.cuh"

namespace jax_rwkv {

// 16 rows of N elements, in 16-byte pieces. A slice is 16 adjacent columns.
template <class Element, int N>
struct Tile {
  static constexpr int kPieceElements = 16 / sizeof(Element);
  static constexpr int kRowPieces = N / kPieceElements;
  static_assert(kRowPieces == 4 || kRowPieces % 8 == 0);

  // The XOR spreads a column of pieces over all banks.
  __device__ uint4& piece(int row, int index) {
    return pieces[row][index ^ (kRowPieces == 4 ? row % 8 / 2 : row % 8)];
  }
  __device__ Element& at(int row, int column) {
    return reinterpret_cast<Element*>(
        &piece(row, column / kPieceElements))[column % kPieceElements];
  }
  // Every four slices repeat the XOR's pattern, which saves working out addresses.
  __device__ uint4& half_row(int slice, int row, int half) {
    return (&piece(row, 2 * (slice & 3) + half))[2 * (slice & ~3)];
  }

  uint4 pieces[kFragmentSize][kRowPieces];
};

// For 16-bit elements, whose type changes as a stage rewrites the tile in place.
template <int N>
using HalfTile = Tile<uint16_t, N>;

// kCount fragments as they lie in registers: a lane's pair i is word [i][lane].
template <int kCount>
struct FragmentStore {
  __device__ uint4& half_row(int slice, int row, int half) {
    return pieces[slice][kFragmentSize * half + row];
  }

  // For global memory, where stmatrix does not reach.
  __device__ void write(int slice, const Fragment& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint32_t*>(pieces[slice])[32 * i + lane_index()] = x.pair[i];
    }
  }

  uint4 pieces[kCount][2 * kFragmentSize];
};

// The side of a product that a fragment is meant for. The values are the same either way; the
// hardware wants them in a different register order, and naming the side saves the moves.
enum Side { kLeft, kRight };

namespace detail {

template <Side kSide, bool kTransposed, class Store>
__device__ inline void* matrix_row(Store& store, int slice) {
  const int low = lane_index() / 8 % 2, high = lane_index() / 16;
  constexpr bool kSwap = kTransposed != (kSide == kRight);
  return &store.half_row(slice, lane_index() % 8 + 8 * (kSwap ? high : low), kSwap ? low : high);
}

template <Side kSide>
__device__ inline Fragment reorder(const Fragment& x) {
  return kSide == kLeft ? x : Fragment{{x.pair[0], x.pair[2], x.pair[1], x.pair[3]}};
}

}  // namespace detail

template <Side kSide, bool kTransposed = false, class Store>
__device__ inline Fragment load(Store& from, int slice) {
  Fragment x;
  ptx::ldmatrix<kTransposed>(x.pair, detail::matrix_row<kSide, kTransposed>(from, slice));
  return detail::reorder<kSide>(x);
}

template <Side kSide, class Store>
__device__ inline Fragment load_transposed(Store& from, int slice) {
  return load<kSide, true>(from, slice);
}

template <bool kTransposed = false, class Store>
__device__ inline void store(Store& to, int slice, const Fragment& x) {
  ptx::stmatrix<kTransposed>(detail::matrix_row<kLeft, kTransposed>(to, slice), x.pair);
}

// Rounds x^T to T, into a slice of a tile.
template <class T, class Element, int N>
__device__ inline void store_transposed(Tile<Element, N>& to, int slice, const Accumulator& x) {
  if constexpr (kIsFloat32<T>) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      to.at(column_of(i), kFragmentSize * slice + row_of(i)) = x.at[i];
    }
  } else {
    store<true>(to, slice, pack<T>(x));
  }
}

// One warp rewrites a tile of T as bfloat16, the type of every product's operands.
template <class T, int N>
__device__ inline void convert_to_bfloat16(HalfTile<N>& tile) {
  if constexpr (!kIsBFloat16<T>) {
    Fragment* fragments = reinterpret_cast<Fragment*>(&tile) + lane_index();
    Fragment converted[kSlices<N>];
#pragma unroll
    for (int i = 0; i < kSlices<N>; ++i) converted[i] = pack(unpack<T>(fragments[32 * i]));
#pragma unroll
    for (int i = 0; i < kSlices<N>; ++i) fragments[32 * i] = converted[i];
  }
}

}  // namespace jax_rwkv

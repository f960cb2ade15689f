// 16 x 16 matrices in a warp's registers, and their one product: left * right^T.
//
// Lane 4 g + q holds rows g and g + 8 of columns 2 q, 2 q + 1, 2 q + 8 and 2 q + 9. Both operands
// and the result share that layout, so a result feeds the next product without shared memory.
#pragma once

#include "kernels/common/convert.cuh"

namespace jax_rwkv {

constexpr int kFragmentSize = 16;
constexpr int kLaneElements = 8;
constexpr unsigned kWholeWarp = ~0u;

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }

// Adds up x over each aligned group of kLanes lanes.
template <int kLanes>
__device__ inline float sum_over_lanes(float x) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) x += __shfl_xor_sync(kWholeWarp, x, bit);
  return x;
}

// A head of size N has this many slices of 16 keys or values.
template <int N>
constexpr int kSlices = N / kFragmentSize;

// Where this lane's element i lies.
__device__ inline int row_half(int i) { return i / 2 % 2; }
__device__ inline int row_of(int i) { return lane_index() / 4 + 8 * row_half(i); }
__device__ inline int column_of(int i) { return 2 * (lane_index() % 4) + i % 2 + 8 * (i / 4); }

// 16-bit elements, bfloat16 unless a type is named. As a mask, each is all ones or zero.
struct alignas(16) Fragment {
  uint32_t pair[4];
};

struct Accumulator {
  float at[kLaneElements];
};

// A number for each of this lane's two rows.
struct PerRow {
  float at[2];
};

template <class Element>
__device__ inline Accumulator accumulator_of(Element element) {
  Accumulator result;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) result.at[i] = element(i);
  return result;
}

template <class Pair>
__device__ inline Fragment fragment_of(Pair pair) {
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

template <class T = BFloat16>
__device__ inline Fragment pack(const Accumulator& x) {
  return fragment_of([&](int i) { return pack_pair<T>(x.at[2 * i], x.at[2 * i + 1]); });
}

template <class T = BFloat16>
__device__ inline Accumulator unpack(const Fragment& x) {
  return accumulator_of(
      [&](int i) { return i % 2 ? high_of<T>(x.pair[i / 2]) : low_of<T>(x.pair[i / 2]); });
}

template <class T = BFloat16>
__device__ inline void add_product(Accumulator& sum, const Fragment& left, const Fragment& right) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (kIsBFloat16<T>) {
      ptx::mma(sum.at + 4 * half, left.pair, right.pair[half], right.pair[half + 2]);
    } else {
      ptx::mma_float16(sum.at + 4 * half, left.pair, right.pair[half], right.pair[half + 2]);
    }
  }
}

__device__ inline Accumulator product(const Fragment& left, const Fragment& right) {
  Accumulator result{};
  add_product(result, left, right);
  return result;
}

__device__ inline Fragment transpose(const Fragment& x) {
  return {{ptx::movmatrix(x.pair[0]), ptx::movmatrix(x.pair[2]), ptx::movmatrix(x.pair[1]),
           ptx::movmatrix(x.pair[3])}};
}

// high + low carries 16 significant bits through a product.
struct SplitFragment {
  Fragment high, low;
};

__device__ inline Accumulator operator+(const Accumulator& x, const Accumulator& y) {
  return accumulator_of([&](int i) { return x.at[i] + y.at[i]; });
}
__device__ inline Accumulator operator-(const Accumulator& x, const Accumulator& y) {
  return accumulator_of([&](int i) { return x.at[i] - y.at[i]; });
}
__device__ inline Accumulator operator*(const Accumulator& x, const Accumulator& y) {
  return accumulator_of([&](int i) { return x.at[i] * y.at[i]; });
}
__device__ inline Accumulator operator*(const Accumulator& x, const PerRow& y) {
  return accumulator_of([&](int i) { return x.at[i] * y.at[row_half(i)]; });
}

template <class T>
__device__ inline Fragment scaled(const Fragment& x, const Accumulator& factor) {
  return pack(unpack<T>(x) * factor);
}

__device__ inline SplitFragment split(const Accumulator& x) {
  const Fragment high = pack(x);
  return {high, pack(x - unpack(high))};
}

// 16 numbers in memory, one for each column or for each row.
__device__ inline Accumulator by_column(const float* numbers) {
  const float2 near = reinterpret_cast<const float2&>(numbers[column_of(0)]);
  const float2 far = reinterpret_cast<const float2&>(numbers[column_of(4)]);
  return {{near.x, near.y, near.x, near.y, far.x, far.y, far.x, far.y}};
}
__device__ inline PerRow by_row(const float* numbers) {
  return {{numbers[row_of(0)], numbers[row_of(2)]}};
}

// Adds this lane's part of each row.
__device__ inline void add_rows(PerRow& sum, const Accumulator& x) {
  sum.at[0] += (x.at[0] + x.at[1]) + (x.at[4] + x.at[5]);
  sum.at[1] += (x.at[2] + x.at[3]) + (x.at[6] + x.at[7]);
}

__device__ inline PerRow across_lanes(PerRow sum) {
  for (float& part : sum.at) {
    part += __shfl_xor_sync(kWholeWarp, part, 1);
    part += __shfl_xor_sync(kWholeWarp, part, 2);
  }
  return sum;
}

// Every element becomes the sum of its row.
__device__ inline Accumulator row_sums(const Accumulator& x) {
  PerRow sum{};
  add_rows(sum, x);
  sum = across_lanes(sum);
  return accumulator_of([&](int i) { return sum.at[row_half(i)]; });
}

// Masks select rather than multiply, so that they stop NaN too.
template <class Predicate>
__device__ inline Fragment mask_where(Predicate holds) {
  return fragment_of([&](int i) {
    const int row = row_of(2 * i), column = column_of(2 * i);
    return (holds(row, column) ? 0xffffu : 0u) | (holds(row, column + 1) ? 0xffff0000u : 0u);
  });
}

template <class Predicate>
__device__ inline Accumulator keep_where(const Accumulator& x, Predicate holds) {
  return accumulator_of([&](int i) { return holds(row_of(i), column_of(i)) ? x.at[i] : 0.0f; });
}

__device__ inline Fragment operator&(const Fragment& x, const Fragment& y) {
  return fragment_of([&](int i) { return x.pair[i] & y.pair[i]; });
}
__device__ inline Fragment operator|(const Fragment& x, const Fragment& y) {
  return fragment_of([&](int i) { return x.pair[i] | y.pair[i]; });
}

__device__ inline Fragment select(bool condition, const Fragment& x, const Fragment& y) {
  return fragment_of([&](int i) { return condition ? x.pair[i] : y.pair[i]; });
}

// The matrix that is 1 under a mask and 0 elsewhere.
template <class T = BFloat16>
__device__ inline Fragment ones(const Fragment& mask) {
  constexpr uint32_t kOnes = kIsBFloat16<T> ? 0x3f803f80u : 0x3c003c00u;
  return fragment_of([&](int i) { return mask.pair[i] & kOnes; });
}

// Column c is kept if bit c of `columns` is set.
__device__ inline Fragment column_mask(uint32_t columns) {
  return mask_where([=](int, int column) { return columns >> column & 1; });
}
__device__ inline Accumulator keep_columns(const Accumulator& x, uint32_t columns) {
  return keep_where(x, [=](int, int column) { return columns >> column & 1; });
}

__device__ inline Accumulator diagonal(const Accumulator& x) {
  return keep_where(x, [](int row, int column) { return row == column; });
}

__device__ inline Accumulator keep_finite(const Accumulator& x) {
  return accumulator_of([&](int i) { return fabsf(x.at[i]) < INFINITY ? x.at[i] : 0.0f; });
}

}  // namespace jax_rwkv

// A float32 state [key, value] spread over 2 N threads, for the token-by-token kernels.
//
// A thread owns 4 adjacent values of every eighth quad of keys. The 8 threads that share values are
// in one warp, so a sum over keys needs no barrier.
#pragma once

#include "kernels/common/fragments.cuh"

namespace jax_rwkv {

// N numbers in memory, by element or by quad.
template <int N>
struct Vector {
  __device__ float& operator[](int i) { return quads[i / 4].at[i % 4]; }
  __device__ float operator[](int i) const { return quads[i / 4].at[i % 4]; }
  __device__ Quad operator()(int i) const { return quads[i]; }

  Quad quads[N / 4];
};

template <int N>
struct StatePatch {
  static constexpr int kKeyQuads = N / 32;

  __device__ static int value_quad() { return 4 * warp_index() + lane_index() % 4; }
  __device__ static int key_quad(int i) { return 8 * i + lane_index() / 4; }
  // One of the threads that share values.
  __device__ static bool leads() { return lane_index() < 4; }

  // Calls visit(key, the 4 values).
  template <class Visit>
  __device__ void for_keys(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kKeyQuads; ++i) visit(4 * key_quad(i / 4) + i % 4, rows[i]);
  }

  // x^T S, for the N numbers of x. `x(i)` is their quad i.
  template <class Keys>
  __device__ Quad read(const Keys& x) const {
    Quad sum{};
#pragma unroll
    for (int i = 0; i < kKeyQuads; ++i) {
      const Quad weights = x(key_quad(i));
#pragma unroll
      for (int e = 0; e < 16; ++e)
        sum.at[e % 4] += weights.at[e / 4] * rows[4 * i + e / 4].at[e % 4];
    }
#pragma unroll
    for (float& part : sum.at) part = sum_over_keys(part);
    return sum;
  }

  // The sum over keys of x y z.
  template <class X, class Y, class Z>
  __device__ static float dot(const X& x, const Y& y, const Z& z) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kKeyQuads; ++i) {
      const Quad xs = x(key_quad(i)), ys = y(key_quad(i)), zs = z(key_quad(i));
#pragma unroll
      for (int e = 0; e < 4; ++e) sum += xs.at[e] * ys.at[e] * zs.at[e];
    }
    return sum_over_keys(sum);
  }

  __device__ static float sum_over_keys(float part) {
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) part += __shfl_xor_sync(kWholeWarp, part, lanes);
    return part;
  }

  // S += x values^T.
  template <class Keys>
  __device__ void write(const Keys& x, const Quad& values) {
    update(x, [&](float& s, float weight, int value) { s = fmaf(weight, values.at[value], s); });
  }

  // S = diag(x) S.
  template <class Keys>
  __device__ void scale(const Keys& x) {
    update(x, [](float& s, float weight, int) { s *= weight; });
  }

  template <class Keys, class Change>
  __device__ void update(const Keys& x, Change change) {
#pragma unroll
    for (int i = 0; i < kKeyQuads; ++i) {
      const Quad weights = x(key_quad(i));
#pragma unroll
      for (int e = 0; e < 16; ++e) change(rows[4 * i + e / 4].at[e % 4], weights.at[e / 4], e % 4);
    }
  }

  // To and from a [value, key] array.
  __device__ void load_transposed(const float* matrix) {
    for_transposed([&](int quad, int i, int value) {
      const Quad keys = reinterpret_cast<const Quad*>(matrix)[quad];
#pragma unroll
      for (int e = 0; e < 4; ++e) rows[4 * i + e].at[value] = keys.at[e];
    });
  }
  __device__ void store_transposed(float* matrix) const {
    for_transposed([&](int quad, int i, int value) {
      const Quad* own = rows + 4 * i;
      reinterpret_cast<Quad*>(matrix)[quad] = {
          {own[0].at[value], own[1].at[value], own[2].at[value], own[3].at[value]}};
    });
  }

  template <class Visit>
  __device__ static void for_transposed(Visit visit) {
#pragma unroll
    for (int e = 0; e < 4 * kKeyQuads; ++e) {
      visit((4 * value_quad() + e % 4) * (N / 4) + key_quad(e / 4), e / 4, e % 4);
    }
  }

  // To and from a [key, value] array. Null reads as zeros.
  __device__ void load(const float* matrix) {
    for_keys([&](int key, Quad& values) {
      values = matrix ? reinterpret_cast<const Quad*>(matrix + key * N)[value_quad()] : Quad{};
    });
  }
  __device__ void store(float* matrix) {
    for_keys([&](int key, Quad& values) {
      reinterpret_cast<Quad*>(matrix + key * N)[value_quad()] = values;
    });
  }

  Quad rows[4 * kKeyQuads];
};

// Above this log decay, rounding the decay to float32 loses much of its distance from 1.
constexpr float kWeakLogDecay = -0.125f;

}  // namespace jax_rwkv

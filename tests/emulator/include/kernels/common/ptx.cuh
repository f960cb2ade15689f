// The host twin of ffi/kernels/common/ptx.cuh, from the PTX manual's fragment layouts.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

template <bool kFloat16>
void mma(Lane* lanes);
void movmatrix(Lane* lanes);
template <bool kTransposed>
void ldmatrix(Lane* lanes);
template <bool kTransposed>
void stmatrix(Lane* lanes);

inline uint32_t round_to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t round_to_float16(float x) {
  return std::isnan(x) ? 0x7fff : bit_cast<uint16_t>(static_cast<_Float16>(x));
}

// XLA's threads read a subnormal float as zero, so those take a way round.
inline double widen_bfloat16(uint16_t bits) {
  if (bits & 0x7f80) return bit_cast<float>(uint32_t{bits} << 16);
  return (bits & 0x7f) * (bits & 0x8000 ? -0x1p-133 : 0x1p-133);
}

inline float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0.0f : x; }

}  // namespace emulator

namespace jax_rwkv::ptx {

inline void* dynamic_shared_memory() { return emulator::shared_memory(); }

inline void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::with_warp(emulator::mma<false>, {{a[0], a[1], a[2], a[3], b0, b1}, {}, d});
}
inline void mma_float16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::with_warp(emulator::mma<true>, {{a[0], a[1], a[2], a[3], b0, b1}, {}, d});
}

inline uint32_t movmatrix(uint32_t pair) {
  return *emulator::with_warp(emulator::movmatrix, {{pair}});
}

template <bool kTransposed>
void ldmatrix(uint32_t (&pairs)[4], const void* row) {
  const emulator::Lane lane{{}, {}, nullptr, const_cast<void*>(row)};
  std::memcpy(pairs, emulator::with_warp(emulator::ldmatrix<kTransposed>, lane), sizeof pairs);
}

template <bool kTransposed>
void stmatrix(void* row, const uint32_t (&pairs)[4]) {
  emulator::with_warp(emulator::stmatrix<kTransposed>,
                      {{pairs[0], pairs[1], pairs[2], pairs[3]}, {}, nullptr, row});
}

inline void copy_async(void* shared, const void* global, bool read) {
  emulator::start_copy(shared, read ? global : nullptr);
}
inline void copy_with_line(void* shared, const void* global, bool read) {
  copy_async(shared, global, read);
}
inline void copy_streaming(void* shared, const void* global, bool read) {
  copy_async(shared, global, read);
}
inline void copy_word_async(void* shared, const void* global, bool read) {
  read ? std::memcpy(shared, global, 4) : std::memset(shared, 0, 4);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int kPending>
void wait_for_copies() {
  emulator::finish_copies(kPending);
}
inline void prefetch_to_l2(const void*) {}

inline float exp2(float x) { return emulator::flush(std::exp2(x)); }
inline float log2(float x) { return std::log2(emulator::flush(x)); }
inline float square_root(float x) { return std::sqrt(emulator::flush(x)); }
inline float reciprocal(float x) { return emulator::flush(1.0f / emulator::flush(x)); }

inline uint32_t pack_bfloat16(float low, float high) {
  return emulator::round_to_bfloat16(low) | emulator::round_to_bfloat16(high) << 16;
}
inline uint32_t pack_float16(float low, float high) {
  return emulator::round_to_float16(low) | emulator::round_to_float16(high) << 16;
}
inline float widen_float16(uint16_t bits) { return emulator::bit_cast<_Float16>(bits); }

inline uint32_t fma_bfloat16(uint32_t x, uint32_t y, uint32_t z) {
  const auto half = [&](int shift) {
    using emulator::widen_bfloat16;
    return widen_bfloat16(x >> shift) * widen_bfloat16(y >> shift) + widen_bfloat16(z >> shift);
  };
  return pack_bfloat16(half(0), half(16));
}

inline void sync_group(int barrier, int threads) { emulator::sync_group(barrier, threads); }

// Kernels never overlap here.
inline void release_next_kernel() {}
inline void wait_for_previous_kernel() {}

inline float max_or_nan(float x, float y) { return std::isunordered(x, y) ? NAN : std::max(x, y); }
inline uint32_t max_or_nan_bfloat16(uint32_t x, uint32_t y) {
  return pack_bfloat16(max_or_nan(__uint_as_float(x << 16), __uint_as_float(y << 16)),
                       max_or_nan(__uint_as_float(x >> 16 << 16), __uint_as_float(y >> 16 << 16)));
}

inline uint32_t max_or_nan_float16(uint32_t x, uint32_t y) {
  return pack_float16(max_or_nan(widen_float16(x), widen_float16(y)),
                      max_or_nan(widen_float16(x >> 16), widen_float16(y >> 16)));
}

}  // namespace jax_rwkv::ptx

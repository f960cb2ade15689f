// The instructions that only sm_90a has or that go with them, for files named *_sm90a.cu.
// tests/emulator holds a host twin of this file.
#pragma once

#include <cuda.h>

#include "kernels/common/convert.cuh"

namespace jax_rwkv::hopper {

// 64 lines of 64 16-bit elements in shared memory. Piece p of a line lies at p ^ (line % 8).
constexpr int kBoxSize = 64;
struct alignas(1024) Box {
  uint4 pieces[kBoxSize][8];
};

// A 16-bit matrix as the copy engine sees it. It must be in a __grid_constant__ argument.
using BoxMap = CUtensorMap;

// A row must be whole 16 bytes. What lies outside the matrix reads as zeros.
inline cudaError_t describe(BoxMap& map, const void* matrix, uint64_t rows, uint64_t columns) {
  static const auto encode = [] {
    constexpr int kCuda12 = 12000;
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, kCuda12, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t sizes[] = {columns, rows}, pitch = 2 * columns;
  const cuuint32_t box[] = {kBoxSize, kBoxSize}, steps[] = {1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix), sizes, &pitch, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status ? cudaErrorInvalidValue : cudaSuccess;
}

__device__ inline void* shared_memory_for_boxes() {
  extern __shared__ Box boxes[];
  return boxes;
}

__device__ inline int block_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A phase ends once all arrivals have come, and all the bytes that they announced.
struct Barrier {
  // A sync_cluster must follow.
  __device__ void start(int arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(address()),
        "r"(arrivals)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // At the barrier that has this one's place in a block of the cluster.
  __device__ void arrive_in(int block) {
    asm volatile(
        "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  // A whole warp waits for the end of an even or an odd phase. At first, an odd one has just ended.
  __device__ void wait(int parity) {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "@!ended bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return ptx::shared_address(this); }

  uint64_t state;
};

// How L2 treats what a copy reads.
enum class Reuse : uint64_t { kLikely = 0x10ull << 56, kNone = 0x12f0ull << 48 };

// Starts a copy to the same place in the cluster's first kBlocks blocks, whose barriers count it.
template <int kBlocks>
__device__ inline void copy_box(Box& to, const BoxMap& from, int row, int column, Barrier& barrier,
                                Reuse reuse) {
#define JAX_RWKV_COPY(kind, blocks)                                                               \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" kind \
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], " blocks                              \
               "%5;" ::"r"(ptx::shared_address(&to)),                                             \
               "l"(&from), "r"(column), "r"(row), "r"(barrier.address()),                         \
               "l"(static_cast<uint64_t>(reuse)), "h"(uint16_t{(1 << kBlocks) - 1})               \
               : "memory")
  if constexpr (kBlocks == 1) {
    JAX_RWKV_COPY("", "");
  } else {
    JAX_RWKV_COPY(".multicast::cluster", "%6, ");
  }
#undef JAX_RWKV_COPY
}

__device__ inline void prefetch_map(const BoxMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// A warpgroup, which is four warps, gives registers to the block or takes them.
template <int kRegisters, bool kMore>
__device__ inline void set_registers() {
  if constexpr (kMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

// Which way the summed axis runs in a box.
enum Inputs { kAlongLines, kAcrossLines };

namespace detail {

// Of 16 inputs of consecutive boxes.
template <Inputs kInputs>
__device__ inline uint64_t descriptor(const Box* boxes, int step) {
  constexpr uint64_t kSwizzled = 1, kEightLines = 1024, kStep = kInputs == kAlongLines ? 32 : 2048;
  constexpr uint64_t kLayout = kSwizzled << 62 | kEightLines / 16 << 32 | sizeof(Box) / 16 << 16;
  return (kLayout | ptx::shared_address(boxes) / 16 % 0x4000) + step * kStep / 16;
}

}  // namespace detail

// clang-format off
#define JAX_RWKV_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" \
    #t "7,%" #t "8,%" #t "9,"
#define JAX_RWKV_30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9," JAX_RWKV_TEN(1) JAX_RWKV_TEN(2)
#define JAX_RWKV_60 JAX_RWKV_30 JAX_RWKV_TEN(3) JAX_RWKV_TEN(4) JAX_RWKV_TEN(5)
#define JAX_RWKV_120 JAX_RWKV_60 JAX_RWKV_TEN(6) JAX_RWKV_TEN(7) JAX_RWKV_TEN(8) JAX_RWKV_TEN(9) \
    JAX_RWKV_TEN(10) JAX_RWKV_TEN(11)
#define JAX_RWKV_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JAX_RWKV_16(i) JAX_RWKV_4(i), JAX_RWKV_4(i + 4), JAX_RWKV_4(i + 8), JAX_RWKV_4(i + 12)
#define JAX_RWKV_32(i) JAX_RWKV_16(i), JAX_RWKV_16(i + 16)
#define JAX_RWKV_TYPED(type, n, flag, operands, ...)                                        \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " flag ", 0;"                           \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type " {" operands ";}"    \
               : __VA_ARGS__                                                                \
               : "r"(int{adds || step}), "l"(a), "l"(b), "n"(int{kLeft}), "n"(int{kRight}))
#define JAX_RWKV_MULTIPLY(n, ...)                                                           \
  if constexpr (kWidth == n && kIsBFloat16<T>) JAX_RWKV_TYPED("bf16.bf16", n, __VA_ARGS__); \
  if constexpr (kWidth == n && !kIsBFloat16<T>) JAX_RWKV_TYPED("f16.f16", n, __VA_ARGS__)

// A warpgroup starts sums[64, kWidth] = left right^T over a box's 64 inputs, or `adds` that.
// A warp holds 16 rows, as an Accumulator for each 16 columns.
template <class T, int kWidth, Inputs kLeft, Inputs kRight>
__device__ inline void start_product(float (&sums)[kWidth / 2], const Box& left, const Box* right,
                                     bool adds) {
  static_assert(kWidth == 64 || kWidth == 128 || kWidth == 256);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kBoxSize / 16; ++step) {
    const uint64_t a = detail::descriptor<kLeft>(&left, step);
    const uint64_t b = detail::descriptor<kRight>(right, step);
    JAX_RWKV_MULTIPLY(64, "%32", JAX_RWKV_30 "%30,%31}, %33, %34, adds, 1, 1, %35, %36",
                      JAX_RWKV_32(0));
    JAX_RWKV_MULTIPLY(128, "%64", JAX_RWKV_60 "%60,%61,%62,%63}, %65, %66, adds, 1, 1, %67, %68",
                      JAX_RWKV_32(0), JAX_RWKV_32(32));
    JAX_RWKV_MULTIPLY(256, "%128", JAX_RWKV_120 "%120,%121,%122,%123,%124,%125,%126,%127}, "
                      "%129, %130, adds, 1, 1, %131, %132",
                      JAX_RWKV_32(0), JAX_RWKV_32(32), JAX_RWKV_32(64), JAX_RWKV_32(96));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// clang-format on

// Waits for this warp's products but the newest.
__device__ inline void finish_earlier_products() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <int kCount>
__device__ inline void finish_products(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));  // Or a read could move above the wait.
}

}  // namespace jax_rwkv::hopper

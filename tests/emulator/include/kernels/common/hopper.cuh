// The host twin of ffi/kernels/common/hopper.cuh. Copies and products take effect at their wait.
#pragma once

#include "kernels/common/convert.cuh"

namespace jax_rwkv::hopper {

constexpr int kBoxSize = 64;
struct alignas(1024) Box {
  uint16_t& at(int line, int column) { return elements[line][column ^ 8 * (line % 8)]; }

  uint16_t elements[kBoxSize][kBoxSize];
};

struct BoxMap {
  const uint16_t* matrix;
  int64_t rows, columns;
};

inline cudaError_t describe(BoxMap& map, const void* matrix, int64_t rows, int64_t columns) {
  map = {static_cast<const uint16_t*>(matrix), rows, columns};
  return columns % 8 || reinterpret_cast<uintptr_t>(matrix) % 16 ? cudaErrorInvalidValue
                                                                 : cudaSuccess;
}

inline void* shared_memory_for_boxes() { return emulator::shared_memory(); }
inline int block_in_cluster() { return emulator::block_in_cluster(); }
inline void sync_cluster() { emulator::sync_cluster(); }

struct Barrier {
  void start(int count) { *this = {int8_t(count), int8_t(count), 0, 0}; }
  void arrive_expecting(int more) { bytes += more, arrive(); }
  void arrive_in(int block) { emulator::in_block(block, this)->arrive(); }
  void wait(int parity);

  void arrive() { --missing, advance(); }
  void advance() {
    if (!missing && !bytes) missing = arrivals, is_odd ^= 1;
  }

  int8_t arrivals, missing, is_odd;
  int32_t bytes;
};

enum class Reuse { kLikely, kNone };

void start_copy(Box* to, const BoxMap& from, int row, int column, Barrier* barrier);

template <int kBlocks>
void copy_box(Box& to, const BoxMap& from, int row, int column, Barrier& barrier, Reuse) {
  for (int i = 0; i < kBlocks; ++i) {
    const int block = kBlocks == 1 ? block_in_cluster() : i;
    start_copy(emulator::in_block(block, &to), from, row, column,
               emulator::in_block(block, &barrier));
  }
}

inline void prefetch_map(const BoxMap&) {}
template <int kRegisters, bool kMore>
void set_registers() {}

enum Inputs { kAlongLines, kAcrossLines };

struct PendingProduct {
  Box *left, *right;
  Inputs left_inputs, right_inputs;
  int width;
  bool is_bfloat16, adds;
};

void start_product(float* sums, const PendingProduct& product);
void finish_all_but(size_t newest);

template <class T, int kWidth, Inputs kLeft, Inputs kRight>
void start_product(float (&sums)[kWidth / 2], Box& left, Box* right, bool adds) {
  start_product(sums, {&left, right, kLeft, kRight, kWidth, kIsBFloat16<T>, adds});
}

inline void finish_earlier_products() { finish_all_but(1); }
inline void finish_products(float*) { finish_all_but(0); }

}  // namespace jax_rwkv::hopper

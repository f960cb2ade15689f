// The matrix instructions. In an 8 x 8 matrix, lane 4 r + c / 2 holds element [r, c].
#include "kernels/common/ptx.cuh"

namespace emulator {
namespace {

uint16_t held(const Lane* lanes, int reg, int row, int column) {
  return lanes[4 * row + column / 2].in[reg] >> 16 * (column % 2);
}

template <bool kFloat16>
float widen(uint16_t bits) {
  return kFloat16 ? jax_rwkv::ptx::widen_float16(bits) : bit_cast<float>(uint32_t{bits} << 16);
}

uint16_t& in_memory(Lane* lanes, int matrix, int row, int column, bool transposed) {
  if (transposed) std::swap(row, column);
  return static_cast<uint16_t*>(lanes[8 * matrix + row].address)[column];
}

template <class Element>
void hand_out(Lane* lanes, int reg, Element element) {
  for (int i = 0; i < 32; ++i) {
    lanes[i].out[reg] = element(i / 4, i % 4 * 2) | uint32_t{element(i / 4, i % 4 * 2 + 1)} << 16;
  }
}

}  // namespace

template <bool kFloat16>
void mma(Lane* lanes) {
  float b[16][8];
  for (int k = 0; k < 16; ++k) {
    for (int n = 0; n < 8; ++n) b[k][n] = widen<kFloat16>(held(lanes, 4 + k / 8, n, k % 8));
  }
  for (int m = 0; m < 16; ++m) {
    float row[8] = {};
    for (int k = 0; k < 16; ++k) {
      const float a = widen<kFloat16>(held(lanes, m / 8 + k / 8 * 2, m % 8, k % 8));
      for (int n = 0; n < 8; ++n) row[n] += a * b[k][n];
    }
    for (int n = 0; n < 8; ++n) lanes[4 * (m % 8) + n / 2].sums[m / 8 * 2 + n % 2] += row[n];
  }
}

void movmatrix(Lane* lanes) {
  hand_out(lanes, 0, [&](int row, int column) { return held(lanes, 0, column, row); });
}

template <bool kTransposed>
void ldmatrix(Lane* lanes) {
  for (int i = 0; i < 4; ++i) {
    hand_out(lanes, i,
             [&](int row, int column) { return in_memory(lanes, i, row, column, kTransposed); });
  }
}

template <bool kTransposed>
void stmatrix(Lane* lanes) {
  for (int i = 0; i < 4; ++i) {
    for (int e = 0; e < 64; ++e) {
      in_memory(lanes, i, e / 8, e % 8, kTransposed) = held(lanes, i, e / 8, e % 8);
    }
  }
}

template void mma<false>(Lane*);
template void mma<true>(Lane*);
template void ldmatrix<false>(Lane*);
template void ldmatrix<true>(Lane*);
template void stmatrix<false>(Lane*);
template void stmatrix<true>(Lane*);

}  // namespace emulator

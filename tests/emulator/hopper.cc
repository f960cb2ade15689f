// The copy engine and the warpgroups' products.
#include "kernels/common/hopper.cuh"

#include <deque>
#include <map>

namespace jax_rwkv::hopper {
namespace {

struct Copy {
  Box* to;
  BoxMap from;
  int row, column;
};

struct WarpProduct {
  PendingProduct work;
  int first_row;
  float* sums[32];
};

std::map<Barrier*, std::vector<Copy>> copies;
std::map<std::pair<int, int>, std::deque<WarpProduct>> products;

std::deque<WarpProduct>& own_products() { return products[{block_in_cluster(), threadIdx.x / 32}]; }

void deliver(const Copy& copy) {
  for (int i = 0; i < kBoxSize * kBoxSize; ++i) {
    const int64_t row = copy.row + i / kBoxSize, column = copy.column + i % kBoxSize;
    const bool inside = row < copy.from.rows && column < copy.from.columns;
    copy.to->at(i / kBoxSize, i % kBoxSize) =
        inside ? copy.from.matrix[row * copy.from.columns + column] : 0;
  }
}

void multiply(const WarpProduct& product) {
  const PendingProduct& work = product.work;
  const auto read = [&](Box* boxes, Inputs inputs, int index, int input) {
    Box& box = boxes[index / kBoxSize];
    index %= kBoxSize;
    const uint16_t bits = inputs == kAlongLines ? box.at(index, input) : box.at(input, index);
    return work.is_bfloat16 ? low_of<BFloat16>(bits) : low_of<Float16>(bits);
  };
  float left[kBoxSize][16];
  for (int i = 0; i < kBoxSize * 16; ++i) {
    left[i / 16][i % 16] = read(work.left, work.left_inputs, product.first_row + i % 16, i / 16);
  }
  for (int n = 0; n < work.width; ++n) {
    float column[16] = {};
    for (int k = 0; k < kBoxSize; ++k) {
      const float right = read(work.right, work.right_inputs, n, k);
      for (int m = 0; m < 16; ++m) column[m] += left[k][m] * right;
    }
    for (int m = 0; m < 16; ++m) {
      float& sum = product.sums[4 * (m % 8) + n % 8 / 2][n / 8 * 4 + m / 8 * 2 + n % 2];
      sum = work.adds ? sum + column[m] : column[m];
    }
  }
}

}  // namespace

void start_copy(Box* to, const BoxMap& from, int row, int column, Barrier* barrier) {
  std::memset(to, 0xff, sizeof(Box));
  copies[barrier].push_back({to, from, row, column});
}

void Barrier::wait(int parity) {
  const auto has_ended = [](emulator::Lane* lanes) {
    Barrier& barrier = *reinterpret_cast<Barrier*>(lanes->sums);
    if (barrier.is_odd == static_cast<int>(lanes->in[0])) {
      for (const Copy& copy : copies[&barrier]) deliver(copy), barrier.bytes -= sizeof(Box);
      copies.erase(&barrier);
      barrier.advance();
    }
    for (int i = 0; i < 32; ++i) lanes[i].out[0] = barrier.is_odd != static_cast<int>(lanes->in[0]);
  };
  const emulator::Lane lane{{static_cast<uint32_t>(parity)}, {}, reinterpret_cast<float*>(this)};
  emulator::wait_until(has_ended, lane);
}

void start_product(float* sums, const PendingProduct& product) {
  if (threadIdx.x % 32 == 0) own_products().push_back({product, int(threadIdx.x / 32 % 4 * 16)});
  own_products().back().sums[threadIdx.x % 32] = sums;
  __syncwarp();
}

void finish_all_but(size_t newest) {
  for (auto& queue = own_products(); queue.size() > newest; queue.pop_front()) {
    multiply(queue.front());
  }
}

}  // namespace jax_rwkv::hopper

// Up to 16 rows of 16-bit x in one launch. At this size a second one would cost a tenth more.
//
// Work: a block per 128 columns and stretch of the inputs. Its warps take turns at 16 inputs,
//       each with its own ring of copies and no barrier, and add up their sums at the end.
// Cost: bound by memory. Every block scales x for itself, in registers.
#pragma once

#include "kernels/common/tiles.cuh"
#include "kernels/mm8/terms.cuh"

namespace jax_rwkv::mm8 {

template <int kWarps, int kStages>
struct Decoder {
  static constexpr int kThreads = 32 * kWarps, kRows = kFragmentSize, kSlices = 4;
  static constexpr int kColumns = kSlices * kSliceColumns;

  // Every copy is 16 aligned bytes.
  static bool takes(const ProductCall& call) {
    return call.rows <= kRows && call.parts == 1 && call.inputs % 8 == 0 && call.outputs % 16 == 0;
  }

  // 16 inputs. Whatever lies outside the call is zeros.
  struct Stage {
    __device__ void fetch(const ProductCall& call, int first_input, int first_column) {
      const int lane = lane_index(), inputs = call.inputs - first_input;
      const int column = first_column + 16 * (lane % 8);
      const uint8_t* from = call.values + int64_t{first_input + lane / 8} * call.outputs + column;
#pragma unroll
      for (int i = 0; i < kFragmentSize; i += 4, from += int64_t{4} * call.outputs) {
        const int input = i + lane / 8;
        ptx::copy_async(&bytes.piece(input, lane % 8), from,
                        input < inputs && column < call.outputs);
      }
      const int row = lane / 2, half = lane % 2;
      const uint16_t* own = static_cast<const uint16_t*>(call.x) + int64_t{row} * call.inputs;
      ptx::copy_async(&x.half_row(0, row, half), own + first_input + 8 * half,
                      row < call.rows && 8 * half < inputs);
      if (lane < 8) {
        const int input = 4 * (lane % 4);
        ptx::copy_async((lane < 4 ? ry : my) + input,
                        (lane < 4 ? call.ry : call.my) + first_input + input, input < inputs);
      }
    }

    HalfTile<kColumns / 2> bytes;
    FragmentStore<1> x;
    float ry[kFragmentSize], my[kFragmentSize];
  };

  struct WarpSums {
    template <class T>
    __device__ void add(Stage& stage) {
      const Accumulator x = unpack<T>(load<kRight>(stage.x, 0));
      const Accumulator ry = by_column(stage.ry), my = by_column(stage.my);
      const Fragment operand = pack(x * ry);
      const Accumulator rounded = unpack(operand);
#pragma unroll
      for (int i = 0; i < kLaneElements; ++i) {
        add_input(terms[row_half(i)], x.at[i], ry.at[i], my.at[i], rounded.at[i]);
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        products[slice].add(Weights(load_transposed<kLeft>(stage.bytes, slice)), operand);
      }
    }

    SliceSums products[kSlices];
    RowTerms terms[2];  // This lane's part of its two rows'.
  };

  struct Totals {
    __device__ void put(const WarpSums& sums, int rows) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        sums.products[slice].for_pairs([&](int row, int column, float even, float odd) {
          if (row < rows)
            products[warp_index()][row][(kSliceColumns * slice + column) / 2] = {even, odd};
        });
      }
      const RowTerms &upper = sums.terms[0], &lower = sums.terms[1];
      const PerRow scaled = across_lanes({{upper.scaled, lower.scaled}});
      const PerRow offset = across_lanes({{upper.offset, lower.offset}});
      const PerRow sum = across_lanes({{upper.sum, lower.sum}});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (lane_index() % 4 == 0) {
          terms[warp_index()][row_of(2 * half)] = {scaled.at[half], offset.at[half], sum.at[half]};
        }
      }
    }

    float2 products[kWarps][kRows][kColumns / 2 + 2];  // Padded against bank conflicts.
    RowTerms terms[kWarps][kRows];
  };

  union Shared {
    Stage stages[kWarps][kStages];
    Totals totals;
  };
};

// Block x is a strip of columns, and y a split of the inputs.
template <class Decoder, class T>
__global__ void __launch_bounds__(Decoder::kThreads) decode(const ProductCall call, int splits) {
  using Shared = typename Decoder::Shared;
  constexpr int kWarps = Decoder::kThreads / 32, kPairs = Decoder::kColumns / 2;
  constexpr int kStages = std::extent_v<decltype(Shared::stages), 1>;
  ptx::release_next_kernel();
  Shared& shared = *static_cast<Shared*>(ptx::dynamic_shared_memory());
  auto& stages = shared.stages[warp_index()];
  const int first_column = blockIdx.x * Decoder::kColumns;
  const int64_t all_steps = ceil_div(call.inputs, kFragmentSize);
  const int begin = all_steps * blockIdx.y / splits + warp_index();
  const int steps =
      ceil_div(static_cast<int>(all_steps * (blockIdx.y + 1) / splits) - begin, kWarps);
  const auto fetch = [&](int step) {
    if (step < steps) {
      stages[step % kStages].fetch(call, (begin + step * kWarps) * kFragmentSize, first_column);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch(step);

  const int pair = threadIdx.x % kPairs, column = first_column + 2 * pair;
  const int existing = min(column, call.outputs - 2);
  const auto rx = Packed<float, 2>::load(call.rx + existing);
  const auto mx = Packed<float, 2>::load(call.mx + existing);

  typename Decoder::WarpSums sums{};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copies<kStages - 2>();
    __syncwarp();
    fetch(step + kStages - 1);
    sums.template add<T>(stages[step % kStages]);
  }

  __syncthreads();  // The totals take the stages' place.
  shared.totals.put(sums, call.rows);
  __syncthreads();
  if (column >= call.outputs) return;
  for (int row = threadIdx.x / kPairs; row < call.rows; row += Decoder::kThreads / kPairs) {
    RowTerms terms{};
    float even = 0.0f, odd = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float2 products = shared.totals.products[warp][row][pair];
      even += products.x, odd += products.y;
      terms = terms + shared.totals.terms[warp][row];
    }
    with_destination(call, [&](auto* y, int64_t stride) {
      store_pair(y + row * stride + column, output_of(even, terms, rx[0], mx[0]),
                 output_of(odd, terms, rx[1], mx[1]));
    });
  }
}

using Decoding = Decoder<8, 4>;

}  // namespace jax_rwkv::mm8

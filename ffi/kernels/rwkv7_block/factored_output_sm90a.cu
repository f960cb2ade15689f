// output.cuh with the gate's second low-rank product inside, so that the gate never reaches memory.
//
// Work: a block has two heads, and takes tile after tile of a row's tokens. A warp multiplies 16
//       tokens of a tile, and then gates them two at a time.
// Cost: bound by memory. The registers of two finished tokens fetch those of the next tile.
#include "kernels/common/ring.cuh"
#include "kernels/common/tiles.cuh"
#include "kernels/rwkv7_block/output.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

using namespace hopper;

constexpr int kWidth = 8, kStages = 5, kThreads = 3 * 128;
constexpr int kHeadLanes = kFactoredHeadSize / kWidth, kTokenLanes = kFactoredStrip / kWidth;
constexpr int kTurnTokens = 32 / kTokenLanes, kTurns = kFragmentSize / kTurnTokens;
static_assert(kFactoredWarps == kMultiplyingWarps);

using Token = Output<kWidth>;
using Piece = Packed<BFloat16, kWidth>;

struct Arguments {
  BoxMap hidden, matrix;
  OutputCall call;
  int steps;     // Of the product.
  void* result;  // Or its cotangent.
  OutputActivations gradients;
  PartialSums parameters;
};

struct Shared {
  Ring<BFloat16, kFactoredStrip, kAlongLines, kAcrossLines, kStages, 1> ring;
  HalfTile<kFactoredStrip> gates[kMultiplyingWarps];
};

// Block x is (row, its turn among the row's blocks), and y a strip of the channels.
struct Tiles {
  __device__ explicit Tiles(const Extent& extent)
      : blocks(gridDim.x / extent.rows),
        row(blockIdx.x / blocks),
        stride(blocks * kLeftRows),
        first(row * extent.time + blockIdx.x % blocks * kLeftRows),
        end((row + 1) * extent.time) {}

  int blocks, row;
  int stride, first, end;  // Tokens count through all rows.
};

template <bool kBackward>
class Lane {
 public:
  __device__ Lane(const Arguments& arguments, const Tiles& tiles)
      : arguments_(arguments), call_(arguments.call), end_(tiles.end) {
    const auto load_norm = [&](auto t) {
      const auto load = [&](const void* parameter) {
        const uint64_t at = element(tiles.row / call_.extent.rows_per_parameter);
        return Packed<decltype(t), kWidth>::load(static_cast<const decltype(t)*>(parameter) + at);
      };
      norm_[0] = load(call_.parameters[0]), norm_[1] = load(call_.parameters[1]);
    };
    call_.extent.parameter_dtype == DType::kFloat32 ? load_norm(float{}) : load_norm(BFloat16{});
  }

  __device__ void fetch(int tile, int turn) {
    const int token = token_of(tile, turn);
    Fetched& x = fetched_[turn] = {};
    if (token >= end_) return;
    const auto load = [&](const void* array) {
      return Piece::load(static_cast<const BFloat16*>(array) + element(token));
    };
    x.y = load(call_.in.y), x.v = load(call_.in.v);
    if constexpr (kBackward) x.d_result = load(arguments_.result);
    x.score = call_.in.score[element(token) / kFactoredHeadSize];
  }

  __device__ void gate(int tile, int turn, HalfTile<kFactoredStrip>& gates) {
    const int token = token_of(tile, turn);
    const auto store = [&](void* array, const Token::Values& x) {
      const Piece rounded = Piece::of([&](int i) { return x.at[i]; });
      if (token < end_) rounded.store(static_cast<BFloat16*>(array) + element(token));
    };
    const Fetched& x = fetched_[turn];
    const uint4& own = gates.piece((token - tile) % kFragmentSize, lane_index() % kTokenLanes);
    const Piece gate = token < end_ ? reinterpret_cast<const Piece&>(own) : Piece{};
    const Token output({x.y, x.v, gate, x.score}, call_, norm_, SumOverHead<kHeadLanes>{});
    if constexpr (kBackward) {
      const OutputActivations& to = arguments_.gradients;
      const Token::Operands d =
          output.pull_back(x.d_result, norm_, sums_, SumOverHead<kHeadLanes>{});
      store(to.y, d.y), store(to.v, d.v), store(to.gate, d.gate);
      if (token < end_ && lane_index() % kHeadLanes == 0) {
        to.score[element(token) / kFactoredHeadSize] = d.score;
      }
    } else {
      store(arguments_.result, output.result());
    }
  }

  // Where a row has fewer warps than stretches, the parts that are left over get zeros.
  __device__ void store_sums(const Tiles& tiles) const {
    const int parts = call_.extent.stretches, warps = tiles.blocks * kFactoredWarps;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto total = Packed<float, kWidth>::of([&](int c) {
        return sums_[i].at[c] + __shfl_xor_sync(kWholeWarp, sums_[i].at[c], kTokenLanes);
      });
      const int own = blockIdx.x % tiles.blocks * kFactoredWarps + warp_index();
      for (int part = own; part < parts && lane_index() < kTokenLanes; part += warps, total = {}) {
        total.store(arguments_.parameters + element(2 * (tiles.row * parts + part) + i));
      }
    }
  }

 private:
  struct Fetched {
    Piece y, v, d_result;
    float score;
  };

  __device__ static int token_of(int tile, int turn) {
    return tile + warp_index() * kFragmentSize + turn * kTurnTokens + lane_index() / kTokenLanes;
  }

  __device__ uint64_t element(int token) const {
    const int channel = blockIdx.y * kFactoredStrip + lane_index() % kTokenLanes * kWidth;
    return int64_t{token} * call_.extent.channels + channel;
  }

  const Arguments& arguments_;
  const OutputCall& call_;
  int end_;
  Token::Norm norm_, sums_ = {};
  Fetched fetched_[kTurns];
};

template <bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    factored_output_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = *static_cast<Shared*>(shared_memory_for_boxes());
  auto& ring = shared.ring.start();
  const Tiles tiles(arguments.call.extent);
  Turn place{};

  if (warp_index() >= kMultiplyingWarps) {
    set_registers<24, false>();
#pragma unroll 1
    for (int tile = tiles.first; warp_index() == kMultiplyingWarps && tile < tiles.end;
         tile += tiles.stride) {
#pragma unroll 1
      for (int step = 0; step < arguments.steps; ++step, place = ring.after(place)) {
        ring.fetch_left(place, arguments.hidden, tile, step * kBoxSize, Reuse::kLikely);
        ring.fetch_right(place, arguments.matrix, blockIdx.y * kFactoredStrip, step * kBoxSize);
      }
    }
  } else {
    set_registers<240, true>();
    auto& gates = shared.gates[warp_index()];
    Lane<kBackward> lane(arguments, tiles);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) lane.fetch(tiles.first, turn);
#pragma unroll 1
    for (int tile = tiles.first; tile < tiles.end; tile += tiles.stride) {
      float sums[kFactoredStrip / 2] = {};
#pragma unroll 1
      for (int step = 0; step < arguments.steps; ++step) ring.multiply(place, sums, step == 0);
      ring.finish(place, sums);
      __syncwarp();
#pragma unroll
      for (int slice = 0; slice < kSlices<kFactoredStrip>; ++slice) {
        store(gates, slice, pack(accumulator_of([&](int i) { return sums[8 * slice + i]; })));
      }
      __syncwarp();
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        lane.gate(tile, turn, gates);
        lane.fetch(tile + tiles.stride, turn);
      }
    }
    if constexpr (kBackward) lane.store_sums(tiles);
  }
  ring.sync();
}

template <bool kBackward>
cudaError_t start(Arguments arguments, const GateFactors& factors, cudaStream_t stream) {
  const Extent& extent = arguments.call.extent;
  const int tokens = extent.rows * extent.time;
  if (const cudaError_t status = describe(arguments.hidden, factors.hidden, tokens, factors.rank)) {
    return status;
  }
  if (const cudaError_t status =
          describe(arguments.matrix, factors.matrix, factors.rank, extent.channels)) {
    return status;
  }
  arguments.steps = ceil_div(factors.rank, kBoxSize);
  Device device;
  if (const cudaError_t status = query(device)) return status;
  const int strips = extent.channels / kFactoredStrip, room = device.multiprocessors / strips;
  const dim3 grid(
      extent.rows * std::clamp(room / extent.rows, 1, extent.stretches / kFactoredWarps), strips);
  return launch(factored_output_kernel<kBackward>, grid, kThreads, sizeof(Shared), stream,
                arguments);
}

}  // namespace

cudaError_t output_forward(const OutputCall& call, const GateFactors& factors, void* result,
                           cudaStream_t stream) {
  return start<false>({{}, {}, call, 0, result}, factors, stream);
}

cudaError_t output_backward(const OutputCall& call, const GateFactors& factors,
                            const void* cotangent, const OutputActivations& gradients,
                            PartialSums parameters, cudaStream_t stream) {
  return start<true>({{}, {}, call, 0, const_cast<void*>(cotangent), gradients, parameters},
                     factors, stream);
}

}  // namespace jax_rwkv::rwkv7_block

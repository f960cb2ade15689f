// Linear combinations of a token's streams: aggregating, distributing, mixing and post_op.
//
// Work: a block per token. A thread holds the same few channels of every stream.
// Cost: bound by memory. Each tensor is read or written once, in either direction.
#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/mhc/launch.h"

namespace jax_rwkv::mhc {
namespace {

constexpr int kForwardThreads = 512, kBackwardThreads = 128;

// A token as a matrix product: y is the last of kSources streams, and g the last column of the
// matrix. Streams that a call lacks are zeros, so one instantiation serves all smaller calls.
template <class Element, int kVectorWidth, int kMaxOutputs, int kMaxInputs, bool kTakesY>
struct Token {
  using T = Element;
  static constexpr int kWidth = kVectorWidth, kOutputs = kMaxOutputs;
  static constexpr int kSources = kMaxInputs + kTakesY, kEntries = kOutputs * kSources;
  using Piece = Packed<T, kWidth>;

  struct Shared {
    float matrix[kOutputs][kSources];
    BlockSums<kEntries> gradient;
  };

  // These find this token's part of a tensor, or of its gradient, and give null for a missing one.
  template <class Pointee>
  __device__ Pointee* entry(Pointee* h, Pointee* g, int index) const {
    const int i = index / kSources, j = index % kSources;
    const int64_t row = int64_t{blockIdx.x} * call.outputs + i;
    if (i >= call.outputs) return nullptr;
    if (j == kMaxInputs) return g ? g + row : nullptr;
    return j < call.inputs ? h + row * call.inputs + j : nullptr;
  }
  __device__ bool has_source(int j) const { return j == kMaxInputs ? !!call.y : j < call.inputs; }
  template <class Pointee>
  __device__ Pointee* source(Pointee* x, Pointee* y, int j) const {
    return j == kMaxInputs ? stream(y, 1, 0) : stream(x, call.inputs, j);
  }
  template <class Pointee>
  __device__ Pointee* stream(Pointee* tensor, int streams, int index) const {
    return tensor + (int64_t{blockIdx.x} * streams + index) * call.channels;
  }

  __device__ Shared& load_matrix() const {
    Shared& shared = *static_cast<Shared*>(ptx::dynamic_shared_memory());
    for (int index = threadIdx.x; index < kEntries; index += blockDim.x) {
      const float* given = entry(call.h, call.g, index);
      shared.matrix[index / kSources][index % kSources] = given ? *given : 0.0f;
    }
    __syncthreads();
    return shared;
  }

  __device__ void load_sources(Piece (&pieces)[kSources], unsigned channel) const {
    const T *x = static_cast<const T*>(call.x), *y = static_cast<const T*>(call.y);
#pragma unroll
    for (int j = 0; j < kSources; ++j) {
      pieces[j] = has_source(j) ? Piece::load(source(x, y, j) + channel) : Piece{};
    }
  }

  const Mixture& call;
};

template <class Piece, int kCount, class Weight>
__device__ inline Piece combine(const Piece (&pieces)[kCount], Weight weight) {
  return Piece::of([&](int element) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf(weight(i), pieces[i][element], sum);
    return sum;
  });
}

template <class Token>
__global__ void __launch_bounds__(kForwardThreads) forward_kernel(const Mixture call, void* out) {
  const Token token{call};
  const auto& matrix = token.load_matrix().matrix;
#pragma unroll 1
  for (unsigned channel = threadIdx.x * Token::kWidth; channel < unsigned(call.channels);
       channel += blockDim.x * Token::kWidth) {
    typename Token::Piece sources[Token::kSources];
    token.load_sources(sources, channel);
#pragma unroll
    for (int i = 0; i < Token::kOutputs; ++i) {
      if (i >= call.outputs) break;
      combine(sources, [&](int j) {
        return matrix[i][j];
      }).store(token.stream(static_cast<typename Token::T*>(out), call.outputs, i) + channel);
    }
  }
}

template <class Token>
__global__ void __launch_bounds__(kBackwardThreads)
    backward_kernel(const Mixture call, const void* d_out, const MixtureGradients gradients) {
  using T = typename Token::T;
  using Piece = typename Token::Piece;
  const Token token{call};
  auto& shared = token.load_matrix();
  float own[Token::kEntries] = {};
#pragma unroll 1
  for (unsigned channel = threadIdx.x * Token::kWidth; channel < unsigned(call.channels);
       channel += blockDim.x * Token::kWidth) {
    Piece sources[Token::kSources], cotangents[Token::kOutputs];
    token.load_sources(sources, channel);
#pragma unroll
    for (int i = 0; i < Token::kOutputs; ++i) {
      const T* stream = token.stream(static_cast<const T*>(d_out), call.outputs, i);
      cotangents[i] = i < call.outputs ? Piece::load(stream + channel) : Piece{};
    }
#pragma unroll
    for (int j = 0; j < Token::kSources; ++j) {
#pragma unroll
      for (int i = 0; i < Token::kOutputs; ++i) {
#pragma unroll
        for (int e = 0; e < Token::kWidth; ++e) {
          own[i * Token::kSources + j] += cotangents[i][e] * sources[j][e];
        }
      }
      const Piece gradient = combine(cotangents, [&](int i) { return shared.matrix[i][j]; });
      T* stream = token.source(static_cast<T*>(gradients.x), static_cast<T*>(gradients.y), j);
      if (token.has_source(j)) gradient.store(stream + channel);
    }
  }
  shared.gradient.add(own);
  for (int index = threadIdx.x; index < Token::kEntries; index += blockDim.x) {
    float* gradient = token.entry(gradients.h, gradients.g, index);
    if (gradient) *gradient = shared.gradient.total(index);
  }
}

// Calls visit(token) with the smallest kind of Token that holds the call.
template <class Visit>
cudaError_t with_token(const Mixture& call, Visit visit) {
  return with_type(call.dtype, [&](auto t) {
    using T = decltype(t);
    constexpr int kWide = kWidest<T>, kMax = kMaxStreams;
    if (call.channels % kWide == 0) {
      if (call.outputs == 1 && !call.y) {
        return call.inputs <= 4 ? visit(Token<T, kWide, 1, 4, false>{call})
                                : visit(Token<T, kWide, 1, kMax, false>{call});
      }
      if (call.outputs <= 4 && call.inputs <= 4) return visit(Token<T, kWide, 4, 4, true>{call});
    }
    // With eight streams, wider pieces would not fit a thread's registers.
    if (call.channels % 4 == 0) return visit(Token<T, 4, kMax, kMax, true>{call});
    return visit(Token<T, 1, kMax, kMax, true>{call});
  });
}

}  // namespace

cudaError_t mix_forward(const Mixture& call, void* out, cudaStream_t stream) {
  return with_token(call, [&](auto token) {
    using Kind = decltype(token);
    return launch(forward_kernel<Kind>, dim3(call.tokens),
                  threads_for(call.channels / Kind::kWidth, kForwardThreads),
                  sizeof(typename Kind::Shared), stream, call, out);
  });
}

cudaError_t mix_backward(const Mixture& call, const void* d_out, const MixtureGradients& gradients,
                         cudaStream_t stream) {
  return with_token(call, [&](auto token) {
    using Kind = decltype(token);
    return launch(backward_kernel<Kind>, dim3(call.tokens),
                  threads_for(call.channels / Kind::kWidth, kBackwardThreads),
                  sizeof(typename Kind::Shared), stream, call, d_out, gradients);
  });
}

}  // namespace jax_rwkv::mhc

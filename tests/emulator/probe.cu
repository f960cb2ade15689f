// Prints what each function of ptx.cuh gives each lane, whether nvcc builds it or the emulator.
#include <cstdio>

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"

using namespace jax_rwkv;

constexpr int kResults = 40;

struct Data {
  uint4 rows[32];  // Small whole numbers in bfloat16, so that products are exact.
  float numbers[32];
  uint32_t exact[kResults][32];
  float approximate[4][32];
};

__global__ void probe(Data* data) {
  ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();
  const int lane = threadIdx.x;
  uint4* shared = static_cast<uint4*>(ptx::dynamic_shared_memory());
  int count = 0;
  const auto put = [&](uint32_t word) { data->exact[count++][lane] = word; };
  const auto put_all = [&](const uint32_t (&words)[4]) {
    for (uint32_t word : words) put(word);
  };
  const auto put_row = [&] {
    __syncwarp();
    put_all({shared[lane].x, shared[lane].y, shared[lane].z, shared[lane].w});
    __syncwarp();
  };

  (lane < 16 ? ptx::copy_async : ptx::copy_streaming)(&shared[lane], &data->rows[lane],
                                                      lane % 16 != 5);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  put_row();

  uint32_t plain[4], transposed[4];
  ptx::ldmatrix<false>(plain, &shared[lane * 7 % 32]);
  ptx::ldmatrix<true>(transposed, &shared[lane * 11 % 32]);
  put_all(plain);
  put_all(transposed);
  __syncwarp();
  ptx::stmatrix<false>(&shared[lane * 3 % 32], transposed);
  put_row();
  ptx::stmatrix<true>(&shared[lane * 5 % 32], plain);
  put_row();
  put(ptx::movmatrix(plain[0]));

  float sums[4] = {1.0f, 2.0f, 3.0f, static_cast<float>(lane)};
  ptx::mma(sums, plain, transposed[1], transposed[2]);
  const uint32_t halves[4] = {ptx::pack_float16(lane, 3.0f), ptx::pack_float16(-2.0f, lane % 5),
                              ptx::pack_float16(lane % 7, 1.0f), ptx::pack_float16(5.0f, -lane)};
  ptx::mma_float16(sums, halves, halves[3], halves[2]);
  for (float sum : sums) put(static_cast<int>(sum));

  const float x = data->numbers[lane], y = data->numbers[31 - lane];
  put(ptx::pack_bfloat16(x, y));
  put(ptx::pack_float16(x, y));
  put(ptx::max_or_nan_float16(ptx::pack_float16(x, y), ptx::pack_float16(-1.0f, 1.0f)));
  put(ptx::pack_bfloat16(ptx::widen_float16(ptx::pack_float16(x, 0.0f)), ptx::max_or_nan(x, y)));
  put(ptx::max_or_nan_bfloat16(ptx::pack_bfloat16(x, y), ptx::pack_bfloat16(-1.0f, 1.0f)));
  put(ptx::fma_bfloat16(plain[0], transposed[0], plain[1]));
  put(ptx::fma_bfloat16(__byte_perm(plain[0], lane, 0x5450), 0x7f007f00,
                        0xc000c000));  // Subnormals.
  data->approximate[0][lane] = ptx::exp2(x);
  data->approximate[1][lane] = ptx::reciprocal(x);
  data->approximate[2][lane] = ptx::log2(fabsf(x) + 4.0f);  // Near 1 its error is absolute.
  data->approximate[3][lane] = ptx::square_root(x);
}

int main() {
  Data* data;
  if (cudaMallocHost(&data, sizeof(Data))) return 1;
  *data = {};
  uint16_t* elements = reinterpret_cast<uint16_t*>(data->rows);
  for (int i = 0; i < 256; ++i) {
    const float value = i * 73 % 256 - 128;
    elements[i] = reinterpret_cast<const uint16_t*>(&value)[1];
  }
  // Ties in both roundings, float16's overflow and underflow, and what is not finite.
  const float special[] = {1.00390625f, 1.01171875f, 1.00048828125f, 65520.0f, 3e-8f,
                           -140.0f,     INFINITY,    -INFINITY,      NAN};
  for (int i = 0; i < 32; ++i) data->numbers[i] = i < 9 ? special[i] : (i - 20.3f) * 1.7f;

  if (launch(probe, dim3(1), 32, sizeof data->rows, nullptr, data) || cudaDeviceSynchronize())
    return 1;
  for (const auto& result : data->exact) {
    for (uint32_t word : result) std::printf("%08x ", word);
  }
  std::printf("\n");
  for (const auto& result : data->approximate) {
    for (float number : result) std::printf("%.9g ", number);
  }
}

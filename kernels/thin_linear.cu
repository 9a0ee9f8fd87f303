// A linear layer for at most 8 tokens, with what stands before and after it fused in.
//
// With so few tokens a step is a chain of short kernels, each waiting on memory. So a small matrix is asked for
// before the wait for the kernel in front, and the RMS norm costs no pass of its own: its scale is a factor of the
// whole row, and is applied to the result. A block makes 8 outputs, its warps sharing the inputs between them. A dot
// product does not care about order, so each lane feeds the tensor cores 8 neighbouring inputs from one wide load.
//
// NORM: x is float32 and is normalised; otherwise it is bfloat16.  GATED: silu(gate) * up, the up rows following the
// gate rows.  OUTPUT: 0 stores bfloat16, 1 stores float32, 2 adds to float32.  `inputs` is a multiple of 32.

#include "common.cuh"

constexpr int WARPS = 8, TILES = GATED ? 2 : 1;
constexpr int PREFETCHED_BYTES = 13 << 20;  // of a larger matrix, much would leave L2 again before its use

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    thin_linear(const void* x, const int* rows, const bf16* norm, const bf16* weight, const bf16* bias, void* out,
                int tokens, int inputs, int outputs, float eps) {
  __shared__ float sums[WARPS][TILES][8][8], squares[WARPS][8];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, token = lane / 4;
  const int first = blockIdx.x * 8, count = min(8, outputs - first);
  let_next_start();
  if (threadIdx.x < TILES && 2LL * TILES * outputs * inputs <= PREFETCHED_BYTES) {
    prefetch(weight + ((long long)threadIdx.x * outputs + first) * inputs, count * inputs * 2);
  }
  if (NORM && threadIdx.x == 32 && blockIdx.x == 0) prefetch(norm, inputs * 2);

  const bool live = token < tokens;
  const long long x_row = (long long)(live && rows ? rows[token] : token) * inputs;
  const bf16* weight_row = weight + (long long)(first + min(lane / 4, count - 1)) * inputs;
  float sum[TILES][4] = {}, square = 0;
  constexpr int STRIDE = WARPS * 32, AHEAD = NORM ? 2 : 6;  // loads that a lane keeps in flight
  await_inputs();
  for (int base = warp * 32 + lane % 4 * 8; base < inputs; base += AHEAD * STRIDE) {
    uint4 w[AHEAD][TILES] = {}, a[AHEAD] = {};
    float4 wide[AHEAD][2] = {};
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      const int k = base + j * STRIDE;
      if (k < inputs) {
        for (int tile = 0; tile < TILES; ++tile) {
          w[j][tile] = *(const uint4*)(weight_row + (long long)tile * outputs * inputs + k);
        }
        if (live) a[j] = *(const uint4*)(NORM ? norm + k : (const bf16*)x + x_row + k);
        if (live && NORM) {
          for (int half = 0; half < 2; ++half) wide[j][half] = ((const float4*)((const float*)x + x_row + k))[half];
        }
      }
    }
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      unsigned values[4] = {a[j].x, a[j].y, a[j].z, a[j].w};
      if (NORM) {
        const float2* pairs = (const float2*)wide[j];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 v = pairs[i], gain = unpack(values[i]);
          square += v.x * v.x + v.y * v.y;
          values[i] = pack(v.x * gain.x, v.y * gain.y);
        }
      }
      for (int tile = 0; tile < TILES; ++tile) {
        mma(sum[tile], {values[0], 0, values[1], 0}, w[j][tile].x, w[j][tile].y);
        mma(sum[tile], {values[2], 0, values[3], 0}, w[j][tile].z, w[j][tile].w);
      }
    }
  }

  for (int tile = 0; tile < TILES; ++tile) {
    sums[warp][tile][token][lane % 4 * 2] = sum[tile][0];
    sums[warp][tile][token][lane % 4 * 2 + 1] = sum[tile][1];
  }
  square += __shfl_xor_sync(~0u, square, 1);
  square += __shfl_xor_sync(~0u, square, 2);
  if (lane % 4 == 0) squares[warp][token] = square;
  __syncthreads();

  const int row = threadIdx.x / 8, column = threadIdx.x % 8;
  if (row >= tokens || column >= count) return;
  float total[TILES] = {}, total_square = 0;
  for (int w = 0; w < WARPS; ++w) {
    for (int tile = 0; tile < TILES; ++tile) total[tile] += sums[w][tile][row][column];
    total_square += squares[w][row];
  }
  for (int tile = 0; tile < TILES; ++tile) {
    if (NORM) total[tile] *= rsqrtf(total_square / inputs + eps);
    if (bias) total[tile] += widen(bias[tile * outputs + first + column]);
  }
  const float value = GATED ? silu(total[0]) * total[TILES - 1] : total[0];
  const long long at = (long long)row * outputs + first + column;
  if (OUTPUT == 0) ((bf16*)out)[at] = narrow(value);
  if (OUTPUT == 1) ((float*)out)[at] = value;
  if (OUTPUT == 2) atomicAdd((float*)out + at, value);  // the only writer, but this spares it a wait for the old value
}

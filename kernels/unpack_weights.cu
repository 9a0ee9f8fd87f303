// Turns a packed matrix into bfloat16 for cuBLAS, which is worth it for many tokens.
// A warp takes a unit: blockIdx.y picks its rows. The lanes' pieces meet in shared memory, so that whole lines are written.

#include "packed.cuh"

constexpr int WARPS = 4, LINE = 32 + 4;  // the padding spreads rows over the banks

extern "C" __global__ void __launch_bounds__(32 * WARPS) unpack_weights(const char* packed, bf16* out, int rows, int inputs) {
  __shared__ __align__(16) unsigned lines[WARPS][16][LINE];
  let_next_start();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = blockIdx.x * WARPS + warp;
  if (slice * 64 >= inputs) return;
  unsigned a[4][4];
  unpack_unit(a, packed + (((long long)slice / SLICES * gridDim.y + blockIdx.y) * SLICES + slice % SLICES) * UNIT_BYTES);
#pragma unroll
  for (int i = 0; i < 16; ++i) lines[warp][lane / 4 + i % 2 * 8][i / 2 * 4 + lane % 4] = scaled(a[i / 4][i % 4], pack(SHRUNK, 0), false);
  __syncwarp();
  await_inputs();
  for (int line = lane / 8; line < 16; line += 4) {
    const long long row = blockIdx.y * 16 + line, input = slice * 64 + lane % 8 * 8;
    if (row < rows && input < inputs) *(uint4*)(out + row * inputs + input) = ((const uint4*)lines[warp][line])[lane % 8];
  }
}

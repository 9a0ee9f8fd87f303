// Weights that stay in FP8 or MXFP4, as PACKING says. thinklab/engine/backends/cuda/packed.py lays them out.
//
// A unit has 16 rows of 64 inputs, in the order in which a warp's lanes give them to the tensor cores, and then 32 bytes of
// scales. A matrix is [64 inputs][16 rows][unit]. A code's bits are moved to those of a tiny bfloat16, and one
// multiplication applies both the scale and the exponent's bias. Their product could overflow, so the weights come out
// too small by the factor SHRUNK.

#include "common.cuh"

#define FP8 1
#define MXFP4 2

[[maybe_unused]] constexpr int CODE_BYTES = PACKING == FP8 ? 1024 : 512, UNIT_BYTES = CODE_BYTES + 32;
[[maybe_unused]] constexpr float SHRUNK = PACKING ? 0x1p32f : 1.f;

__device__ inline unsigned scaled(unsigned pair, unsigned scales) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scales), "r"(0x80008000));
  return pair;
}

// The lane's part of the unit as `mma` wants it, for each 16 inputs.
__device__ inline void unpack_unit(unsigned (&a)[4][4], const char* unit) {
  const int lane = threadIdx.x % 32;
  const unsigned scales = ((const unsigned*)(unit + CODE_BYTES))[lane / 4];
  const uint4 first = ((const uint4*)unit)[lane], second = PACKING == FP8 ? ((const uint4*)unit)[32 + lane] : first;
  const unsigned words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int lower = i % 2;  // the lane's second row, eight further down
    if (PACKING == FP8) {
      const unsigned word = words[i / 2], sign = lower ? word : word << 8, rest = lower ? word >> 4 : word << 4;
      a[i / 4][i % 4] = scaled((sign & 0x80008000) | (rest & 0x07f007f0), __byte_perm(scales, 0, lower ? 0x3232 : 0x1010));
    } else {
      // The product has the code twice: once with its sign in place, and once with the other three bits.
      const unsigned word = words[i / 4] >> i / 2 % 2 * 8, twice = lower ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040;
      a[i / 4][i % 4] = scaled(twice & 0x81c081c0, __byte_perm(scales, 0, 0x4040 + 0x0101 * (i / 8 * 2 + lower)) << 7);
    }
  }
}

// Weights that stay in FP8 or MXFP4, as PACKING says. thinklab/engine/backends/cuda/packed.py lays them out.
//
// A unit has 16 rows of 64 inputs, in the order in which a warp's lanes give them to the tensor cores, and then 32 bytes of
// scales. A matrix is [step][16 rows][SLICES units], where a step has as many
// inputs as one stage of the linear kernel. A code's bits are moved to those of a tiny bfloat16, and one
// multiplication applies both the scale and the exponent's bias. Their product could overflow, so the weights come out
// too small by the factor SHRUNK.

#include "common.cuh"

#define FP8 1
#define MXFP4 2

[[maybe_unused]] constexpr int CODE_BYTES = PACKING == FP8 ? 1024 : 512, UNIT_BYTES = CODE_BYTES + 32;
[[maybe_unused]] constexpr int SLICES = PACKING + 1;
[[maybe_unused]] constexpr float SHRUNK = PACKING ? 0x1p32f : 1.f;

// Both halves of `pair` times one of those of `scales`.
__device__ inline unsigned scaled(unsigned pair, unsigned scales, bool high) {
  unsigned both;  // spelled so that the multiplication itself picks the half
  if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(scales));
  if (!high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(scales));
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(both), "r"(0x80008000));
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
    const bool lower = i % 2;  // the lane's second row, eight further down
    if (PACKING == FP8) {
      const unsigned word = words[i / 2], sign = lower ? word : word << 8, rest = lower ? word >> 4 : word << 4;
      a[i / 4][i % 4] = scaled((sign & 0x80008000) | (rest & 0x07f007f0), scales, lower);
    } else {
      // A half has four codes. Three need only a shift, and the last has the bits that those leave over.
      const unsigned word = words[i / 4], last = (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00c000c0);
      const unsigned powers = (i < 8 ? scales << 7 : scales >> 1) & 0x7f807f80;
      a[i / 4][i % 4] = scaled(i % 4 < 3 ? word << i % 4 * 3 & 0x81c081c0 : last, powers, lower);
    }
  }
}

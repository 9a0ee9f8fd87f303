// Adds a bias to each row of a product. Few models have one, so it is not worth fusing.

#include "common.cuh"

extern "C" __global__ void add_bias(void* x, const bf16* bias, int width, int is_float32) {
  let_next_start();
  await_inputs();
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= width) return;
  const long long at = (long long)blockIdx.x * width + i;
  if (is_float32) {
    ((float*)x)[at] += widen(bias[i]);
  } else {
    ((bf16*)x)[at] = narrow(widen(((bf16*)x)[at]) + widen(bias[i]));
  }
}

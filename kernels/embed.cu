// Looks up each token's embedding. The residual stream is float32, so that rounding does not add up over the layers.

#include "common.cuh"

extern "C" __global__ void embed(const long long* tokens, const bf16* table, float* x, int hidden) {
  await_inputs();  // first, so that no kernel of this step starts before the last step has ended
  let_next_start();
  const bf16* row = table + tokens[blockIdx.x] * hidden;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) x[(long long)blockIdx.x * hidden + i] = __bfloat162float(row[i]);
}

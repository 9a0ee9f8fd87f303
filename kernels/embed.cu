// Looks up each token's embedding. The residual stream is float32, so that rounding does not add up over the layers.
// As the first kernel of a step, this also clears the counts of routing.cuh.

#include "common.cuh"

extern "C" __global__ void embed(const long long* tokens, const bf16* table, float* x, int hidden, int* counts,
                                 int count_size) {
  await_inputs();  // first, so that no kernel of this step starts before the last step has ended
  let_next_start();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count_size; i += gridDim.x * blockDim.x) counts[i] = 0;
  const bf16* row = table + tokens[blockIdx.x] * hidden;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) x[(long long)blockIdx.x * hidden + i] = widen(row[i]);
}

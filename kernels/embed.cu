// Looks up each token's embedding. The residual stream is float32, so that rounding does not add up over the layers.
// As the first kernel of a step, this also clears the counts of routing.cuh, and leaves each token in the cache for
// draft.cu. `grouped` has the tokens in the order of `token_rows`, which differs where prefill and decode rows mix.

#include "common.cuh"

extern "C" __global__ void embed(const long long* tokens, const bf16* table, float* x, int hidden, int* counts,
                                 int count_size, int* cached_tokens, const long long* grouped, const int* token_rows,
                                 const int* positions, const int* pages, const int4* rows) {
  await_inputs();  // first, so that no kernel of this step starts before the last step has ended
  let_next_start();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count_size; i += gridDim.x * blockDim.x) counts[i] = 0;
  if (blockIdx.y) {  // a block of its own, so that the embedding does not wait for these loads
    const int row = token_rows[blockIdx.x], position = positions[blockIdx.x];
    if (threadIdx.x || row < 0) return;
    cached_tokens[pages[rows[row].x + position / PAGE] * PAGE + position % PAGE] = (int)grouped[blockIdx.x];
    return;
  }
  const bf16* row = table + tokens[blockIdx.x] * hidden;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) x[(long long)blockIdx.x * hidden + i] = widen(row[i]);
}

// Speculation: a row keeps its first sampled token, and one more for each leading draft that was drawn too.
// The speculative limit operator wants the step of the last of them, so that is worked out here as well.

#include "common.cuh"

extern "C" __global__ void accept_drafts(const long long* sampled, const long long* drafts, const bool* stop_flags,
                                         const int4* rows, const long long* eos_token_ids, int* accept_num,
                                         long long* step_idx, int eos_count, int batch, int width) {
  let_next_start();
  await_inputs();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= batch || stop_flags[row]) return;
  int accepted = 1;
  for (; accepted < rows[row].z; ++accepted) {
    const long long draft = drafts[row * (width - 1) + accepted - 1];
    bool goes_on = sampled[row * width + accepted - 1] == draft;
    for (int i = 0; i < eos_count; ++i) goes_on &= draft != eos_token_ids[i];
    if (!goes_on) break;
  }
  accept_num[row] = accepted;
  step_idx[row] += accepted - 1;
}

// The end of a step: records each row's new tokens, and feeds the last one back as the next step's input.
// So the host can queue a burst of decode steps and look once. A row that ends is idled until then.

#include "common.cuh"

extern "C" __global__ void advance(const long long* sampled, const long long* next_tokens, const int* accept_num,
                                   const int* remaining, const long long* eos_token_ids, int* counts,
                                   int* sampled_history, int* emitted_history, bool* stop_flags, long long* step_idx,
                                   long long* tokens, int* token_rows, int* positions, int* sample_positions,
                                   int4* rows, int eos_count, int batch, int width, int history) {
  let_next_start();
  await_inputs();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= batch || stop_flags[row]) return;
  const int before = counts[row], count = width > 1 ? accept_num[row] : 1;
  for (int i = 0; i < count; ++i) {
    sampled_history[row * history + before + i] = (int)sampled[row * width + i];
    emitted_history[row * history + before + i] = (int)next_tokens[row * width + i];
  }
  counts[row] = before + count;

  // The rest matters only in a burst, where each row has one token and so token `row` is its own.
  const long long token = next_tokens[row * width];
  bool ended = before + count >= remaining[row] || sampled[row * width] < 0;
  for (int i = 0; i < eos_count; ++i) ended |= token == eos_token_ids[i];
  if (ended) {
    stop_flags[row] = true, token_rows[row] = -1, rows[row].z = 0;
  } else {
    tokens[row] = token;
    ++positions[row], ++sample_positions[row], ++step_idx[row], ++rows[row].w;
  }
}

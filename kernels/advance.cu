// The end of a step: records each row's new tokens, and feeds the last one back as the next step's input.
// So the host can queue a burst of decode steps and look once. A row that ends is idled until then.

#include "common.cuh"

// `draft_counts` adds up the drafts that were tried, and those that were accepted.
extern "C" __global__ void advance(const long long* sampled, const long long* next_tokens, const int* accept_num,
                                   const int* remaining, const bool* pauses, const long long* eos_token_ids, int* counts,
                                   int* draft_counts, int2* drawn_history, bool* stop_flags, long long* step_idx,
                                   long long* tokens, int* token_rows, int* positions, int* sample_positions, int4* rows,
                                   int* states_at, int eos_count, int think_end, int batch, int width, int history) {
  let_next_start();
  await_inputs();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= batch || stop_flags[row]) return;
  const int before = counts[row], count = width > 1 ? accept_num[row] : 1;
  int2 drawn = {};  // as sampled, and as emitted
  bool closed = false;
  for (int i = 0; i < count; ++i) {
    drawn_history[row * history + before + i] = drawn = {(int)sampled[row * width + i], (int)next_tokens[row * width + i]};
    closed |= drawn.y == think_end;
  }
  counts[row] = before + count, states_at[row] = sample_positions[row] / PAGE * PAGE;  // see states.cuh
  if (width > 1) atomicAdd(draft_counts, rows[row].z - 1), atomicAdd(draft_counts + 1, count - 1);

  // The rest matters only in a burst, where token `row` is the row's own until place_drafts moves it.
  bool ended = before + count >= remaining[row] || drawn.x < 0 || (closed && pauses[row]);
  for (int i = 0; i < eos_count; ++i) ended |= drawn.y == eos_token_ids[i];
  if (ended) {
    stop_flags[row] = true, token_rows[row] = -1, rows[row].z = 0;
  } else {
    const int context = sample_positions[row] += count;
    tokens[row] = drawn.y, positions[row] = context - 1, rows[row].w = context, ++step_idx[row];
  }
}

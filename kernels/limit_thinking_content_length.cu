// Holds each row's newest token to its thinking and reply limits. Rows are independent: one thread each.

#include "limit_state.cuh"

extern "C" __global__ void limit_thinking_content_length(
    long long* next_tokens, const int* max_think_lens, int* max_reply_lens, const long long* step_idx,
    int* limit_status, const bool* stop_flags, const long long* eos_token_ids, const long long* inject_token_ids,
    long long think_end_id, int decode_role, int eos_count, int inject_count, int batch) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= batch) return;
  // Everything is loaded before the first branch, so that the loads share one trip to memory.
  LimitRow row = {max_think_lens[i], max_reply_lens[i], limit_status[i]};
  long long token = next_tokens[i];
  const long long step = step_idx[i];
  if (stop_flags[i] || (row.think_limit < 0 && row.reply_limit < 0)) return;

  limit_token({eos_token_ids, eos_count, inject_token_ids, inject_count, think_end_id, decode_role != 0}, row, token,
              step);
  next_tokens[i] = token;
  limit_status[i] = row.status;
  max_reply_lens[i] = row.reply_limit;
}

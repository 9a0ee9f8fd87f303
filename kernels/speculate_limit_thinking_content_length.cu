// The limit operator over the several tokens that a speculative step accepts. One thread walks one row.
// A forced token ends the row, because the tokens after it were drawn for a prefix that no longer stands.

#include "limit_state.cuh"

extern "C" __global__ void speculate_limit_thinking_content_length(
    long long* next_tokens, const int* max_think_lens, int* max_reply_lens, long long* step_idx, int* limit_status,
    int* accept_num, const bool* stop_flags, const long long* eos_token_ids, const long long* inject_token_ids,
    long long think_end_id, int decode_role, int eos_count, int inject_count, int batch, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= batch) return;
  LimitRow row = {max_think_lens[i], max_reply_lens[i], limit_status[i]};
  long long* tokens = next_tokens + (long long)i * width;
  long long ahead = tokens[0];  // each token is loaded a turn before its use, to keep memory off the critical path
  const int accepted = min(accept_num[i], width);
  const long long first_step = step_idx[i] - accepted + 1;
  if (stop_flags[i] || accepted <= 0 || (row.think_limit < 0 && row.reply_limit < 0)) return;

  const LimitTokens ids = {eos_token_ids, eos_count, inject_token_ids, inject_count, think_end_id, decode_role != 0};
#pragma unroll 1
  for (int j = 0; j < accepted; ++j) {
    long long token = ahead;
    ahead = tokens[min(j + 1, width - 1)];
    if (limit_token(ids, row, token, first_step + j)) {
      tokens[j] = token;
      accept_num[i] = j + 1;
      step_idx[i] = first_step + j;
      break;
    }
  }
  limit_status[i] = row.status;
  max_reply_lens[i] = row.reply_limit;
}

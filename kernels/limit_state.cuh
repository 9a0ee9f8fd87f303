// The state machine of both limit operators: one token of one row at a time.
//
// With I injected tokens, a row's status is 0 while it thinks, k in 1..I when injected token k comes next,
// I + 1 once it is closed, and I + 2 + n when n reply tokens have been counted.

struct LimitTokens {
  const long long* eos;
  int eos_count;
  const long long* inject;
  int inject_count;
  long long think_end;
  bool decode_role;
};

struct LimitRow {
  int think_limit, reply_limit, status;
};

// Advances `row` over `token`, which stands at `step`. Returns whether the token was forced.
__device__ inline bool limit_token(const LimitTokens& ids, LimitRow& row, long long& token, long long step) {
  const int closed = ids.inject_count + 1;
  const int before = max(row.status, 0);
  int status = before;
  bool forced = false;

  if (status == 0 && token == ids.think_end) {
    status = closed;
    if (row.reply_limit >= 0) row.reply_limit += 2;
  }
  if (status == 0 && row.think_limit >= 0) {
    bool is_eos = false;
#pragma unroll 1
    for (int i = 0; i < ids.eos_count; ++i) is_eos |= token == ids.eos[i];
    if (row.think_limit == 0) {
      status = ids.decode_role ? 2 : 1;  // the prefill node has sent the first injected token
    } else if (step == row.think_limit || (is_eos && ids.inject_count > 0)) {
      status = 1;
    }
  }
  if (row.think_limit >= 0 && status >= 1 && status < closed) {
    token = ids.inject[status++ - 1];
    forced = true;
  }
  if (row.reply_limit >= 0 && (status > closed || before == closed)) {
    int counted = max(status - closed - 1, 0) + 1;
    if (counted > row.reply_limit) {
      counted = row.reply_limit;
      token = ids.eos[0];
      forced = true;
    }
    status = closed + 1 + counted;
  }
  row.status = status;
  return forced;
}

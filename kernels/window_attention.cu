// Attention in a windowed layer, for prompts and decoding alike. A window is short, so a block gathers it in one go.
//
// A block takes up to TOKENS tokens of one row, and each warp 16 of their queries. There is a block for each token
// (blockIdx.x) and KV head (blockIdx.y), and those whose token another has taken end at once. Keys are taken page by
// page, so a result has the same bits however the text was cut.

#include "window.cuh"

constexpr int THREADS = 128, TOKENS = THREADS / 2 / GROUP, PAGES = 640 / HEAD_DIM, PIECES = HEAD_DIM / 8;

extern "C" __global__ void __launch_bounds__(THREADS)
    window_attention(Window window, States all, const int* token_rows, const float* sinks, bf16* out) {
  __shared__ __align__(128) bf16 tiles[PAGES * TILE];
  let_next_start();
  const int token = blockIdx.x, kv_head = blockIdx.y, row = token_rows[token];
  if (row < 0) return await_inputs();
  const Span span = all.of(row);
  if ((token - span.first_token) % TOKENS) return;
  const int first = span.start + token - span.first_token, end = min(first + TOKENS, span.end), oldest = max(first - WINDOW + 1, 0);
  auto query = [&](int half) -> Query {
    const int index = threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4, later = index / GROUP;
    return {first + later < end ? token + later : -1, kv_head * GROUP + index % GROUP, first + later};
  };
  const Query queries[] = {query(0), query(1)};
  const float2 sunk = Attention::sinks_of(sinks, queries);

  // Of the pages from `first_key` on, those keys that earlier steps made, or the others.
  auto fetch = [&](int first_key, bool earlier) {
    const int keys = min(PAGES, (end - first_key + PAGE - 1) / PAGE) * PAGE, old = min(max(span.start - first_key, 0), keys);
    for (int i = threadIdx.x + (earlier ? 0 : old) * 2 * PIECES; i < (earlier ? old : keys) * 2 * PIECES; i += THREADS) {
      const int key = i / (2 * PIECES), is_value = i / PIECES % 2, feature = i % PIECES * 8, position = first_key + key;
      const bool known = position >= oldest && position < end;  // the others become zeros: their memory may hold NaN
      const bf16* source = window.row(span, known ? position : first) + (is_value * KV_HEADS + kv_head) * HEAD_DIM + feature;
      const bf16* target = tiles + key / PAGE * TILE + (is_value * PAGE + key % PAGE) * HEAD_DIM + in_row<HEAD_DIM>(key, feature);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(known ? 16 : 0) : "memory");
    }
  };
  int first_key = oldest / PAGE * PAGE;
  fetch(first_key, true);
  await_inputs();
  fetch(first_key, false);
  Attention attention(window.qkv, queries);
  attention.sink(sunk);
  const bool used = __any_sync(~0u, queries[0].token >= 0);
  while (true) {
    await_copies();
    __syncthreads();
    for (int page = 0; page < PAGES && first_key < end; ++page, first_key += PAGE) {
      if (used) attention.attend<1, WINDOW>(tiles + page * TILE, first_key);
    }
    if (first_key >= end) break;
    __syncthreads();
    fetch(first_key, true), fetch(first_key, false);
  }
  attention.finish(queries, out);
}

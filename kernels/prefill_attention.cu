// Causal attention for requests with many new tokens. This is bound by arithmetic, so a block's warps take
// 16 queries each and share the keys, which stream through two buffers while the tensor cores work on the other.
//
// The host lists the work as (request, first query); blockIdx.y is the KV head.

#include "attention.cuh"

constexpr int WARPS = 4, PAGES = HEAD_DIM > 128 ? 2 : 4;

struct Request {
  const int* pages;
  int first_token, queries, context;  // queries counts (token, head) pairs; context counts keys, this step's too

  __device__ int last_key(int query) const { return min(context - queries / GROUP + query / GROUP, context - 1); }
  __device__ Query query(int kv_head, int index) const {
    return {index < queries ? first_token + index / GROUP : -1, kv_head * GROUP + index % GROUP, last_key(index)};
  }
};

// `rows` holds four numbers for each request: its first page's place, its first token, its tokens and its context.
extern "C" __global__ void __launch_bounds__(WARPS * 32, HEAD_DIM > 128 ? 1 : 3)
    prefill_attention(const bf16* qkv, const bf16* cache, bf16* out, const int4* rows, const int* pages,
                      const float* sinks, const int2* work) {
  extern __shared__ __align__(128) bf16 tiles[];  // [2][PAGES][TILE]
  let_next_start();
  await_inputs();
  const int2 item = work[blockIdx.x];
  const int4 row = rows[item.x];
  const Request request = {pages + row.x, row.y, row.z * GROUP, row.w};
  const int kv_head = blockIdx.y, lane = threadIdx.x % 32, first_query = item.y + threadIdx.x / 32 * 16;
  const int keys = request.last_key(item.y + WARPS * 16 - 1) + 1;

  auto fetch = [&](int first_key, int buffer) {
    if (first_key < keys) {
#pragma unroll
      for (int i = 0; i < PAGES; ++i) {
        const int valid = keys - first_key - i * PAGE, page = request.pages[min(first_key / PAGE + i, (keys - 1) / PAGE)];
        start_copy<WARPS * 32>(tiles + (buffer * PAGES + i) * TILE, page_of(cache, page, kv_head), valid, threadIdx.x, false);
      }
    }
  };
  fetch(0, 0);
  const int mine = first_query + lane / 4;
  const Query queries[] = {request.query(kv_head, mine), request.query(kv_head, mine + 8)};
  Attention attention(qkv, queries);
  attention.sink(Attention::sinks_of(sinks, queries));
  const int my_keys = first_query < request.queries ? request.last_key(first_query + 15) + 1 : 0;
  for (int first_key = 0, buffer = 0; first_key < keys; first_key += PAGES * PAGE, buffer ^= 1) {
    await_copies();
    __syncthreads();  // this buffer is whole, and every warp has left the other one
    fetch(first_key + PAGES * PAGE, buffer ^ 1);
    if (first_key < my_keys) attention.attend<PAGES>(tiles + buffer * PAGES * TILE, first_key);
  }
  attention.finish({request.query(kv_head, mine), request.query(kv_head, mine + 8)}, out);
}

// Causal attention for requests with many new tokens. This is bound by arithmetic, so a block's warps take
// 16 queries each and share the keys, which stream through two buffers while the tensor cores work on the other.
//
// The host lists the work as (request, first query); blockIdx.y is the KV head.

#include "attention.cuh"

constexpr int WARPS = 4, PAGES = HEAD_DIM > 128 ? 2 : 4;

extern "C" __global__ void __launch_bounds__(WARPS * 32, HEAD_DIM > 128 ? 1 : 3)
    prefill_attention(const bf16* qkv, const bf16* cache, bf16* out, const int4* rows, const int* pages,
                      const int2* work) {
  extern __shared__ __align__(16) bf16 tiles[];  // [2][PAGES][TILE]
  let_next_start();
  await_inputs();
  const int2 item = work[blockIdx.x];
  const Request request = read_request(rows, pages, item.x);
  const int kv_head = blockIdx.y, lane = threadIdx.x % 32, first_query = item.y + threadIdx.x / 32 * 16;
  const int keys = request.last_key(item.y + WARPS * 16 - 1) + 1;

  auto fetch = [&](int first_key, int buffer) {
    if (first_key < keys) {
#pragma unroll
      for (int i = 0; i < PAGES; ++i) {
        const int valid = keys - first_key - i * PAGE, page = request.pages[min(first_key / PAGE + i, (keys - 1) / PAGE)];
        start_copy<WARPS * 32>(tiles + (buffer * PAGES + i) * TILE, cache, page, kv_head, valid, threadIdx.x);
      }
    }
  };
  fetch(0, 0);
  Attention attention(qkv, request, kv_head, first_query);
  const int my_keys = first_query < request.queries ? request.last_key(first_query + 15) + 1 : 0;
  for (int first_key = 0, buffer = 0; first_key < keys; first_key += PAGES * PAGE, buffer ^= 1) {
    await_copies();
    __syncthreads();  // this buffer is whole, and every warp has left the other one
    fetch(first_key + PAGES * PAGE, buffer ^ 1);
    if (first_key < my_keys) attention.attend<PAGES>(tiles + buffer * PAGES * TILE, first_key);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first_query + lane / 4 + 8 * half;
    const float scale = 1.f / attention.denominator(half);
    if (query >= request.queries) continue;
    unsigned* row = output_row(out, request, kv_head, query);
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 8; ++i) {
      row[i * 4 + lane % 4] = pack(attention.out[i][2 * half] * scale, attention.out[i][2 * half + 1] * scale);
    }
  }
}

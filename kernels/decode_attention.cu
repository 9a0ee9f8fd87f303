// Attention for requests with one new token, or a few under speculation. This is bound by reading the cache, so the
// work is cut along the keys: the host splits each request in proportion to its length, a block takes one split of
// one KV head, and each of its warps takes every fourth page through a buffer of its own, with no barrier.
// While one warp computes, the others on its multiprocessor keep the memory busy; a second buffer measured slower.
// The warps' results are merged in shared memory, and the splits' by merge_attention.
//
// blockIdx.x picks the KV head, blockIdx.y the work and blockIdx.z the tile of 16 queries. The host lists splits that
// start on the same page side by side, so forks of one trunk read their shared pages together, and once from memory.

#include "attention.cuh"

constexpr int WARPS = 4;

struct __align__(16) Work {
  int request;  // -1 is padding
  int first_page, end_page;  // the last split has no end, since its request grows during a burst
  int slot;                  // its place among the partial results, or -1 if it is its request's only split
};

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    decode_attention(const bf16* qkv, const bf16* cache, bf16* out, const int4* rows, const int* pages,
                     const Work* work, float* partials) {
  extern __shared__ __align__(16) bf16 tiles[];  // [WARPS][TILE], and later the warps' partial results
  let_next_start();
  const Work item = work[blockIdx.y];
  if (item.request < 0) return;
  const Request request = read_request(rows, pages, item.request);
  const int kv_head = blockIdx.x, first_query = blockIdx.z * 16, queries = min(request.queries - first_query, 16);
  if (queries <= 0) return await_inputs();

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first = item.first_page + warp, end = min(item.end_page, (request.context + PAGE - 1) / PAGE);
  bf16* tile = tiles + warp * TILE;

  int page = first < end ? request.pages[first] : 0;
  auto fetch = [&](int index) {
    if (index < end) start_copy<32>(tile, cache, page, kv_head, request.context - index * PAGE, lane);
    if (index + WARPS < end) page = request.pages[index + WARPS];  // a turn before it is needed
  };
  if (first >= request.last_key(0) / PAGE) await_inputs();  // this step writes to that page
  fetch(first);
  await_inputs();
  Attention attention(qkv, request, kv_head, first_query);
  for (int index = first; index < end; index += WARPS) {
    await_copies();
    __syncwarp();
    attention.attend<1>(tile, index * PAGE);
    __syncwarp();
    fetch(index + WARPS);
  }

  __syncthreads();
  float* warp_parts = (float*)tiles;  // [WARPS][16][PART]
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = lane / 4 + 8 * half;
    const float denominator = attention.denominator(half);
    if (query >= queries) continue;
    float2* part = (float2*)(warp_parts + (warp * 16 + query) * PART);
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 8; ++i) part[i * 4 + lane % 4] = {attention.out[i][2 * half], attention.out[i][2 * half + 1]};
    if (lane % 4 == 0) part[HEAD_DIM / 2] = {attention.peak[half], denominator};
  }
  __syncthreads();

  for (int i = 4 * threadIdx.x; i < queries * HEAD_DIM; i += 4 * WARPS * 32) {
    const int query = i / HEAD_DIM, feature = i % HEAD_DIM;
    const Partial merged = merge<WARPS>(warp_parts + query * PART, WARPS, 16 * PART, feature);
    if (item.slot < 0) {
      merged.finish(out, request, kv_head, first_query + query, feature);
    } else {
      merged.store(partials + partial_row(gridDim.y, kv_head, first_query + query, item.slot) * PART, feature);
    }
  }
}

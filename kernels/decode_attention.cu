// Attention for requests with one new token, or a few. This is bound by reading the cache, so the work is cut along the
// keys: the host splits each request in proportion to its length, a block takes one split of one KV head, and each of
// its warps takes every fourth page through a buffer of its own, with no barrier. While one warp computes, the others
// on its multiprocessor keep the memory busy. The warps' results are merged in shared memory, and the splits' by
// merge_attention. On Hopper a full page is one request to the copy engine, which reads 6% faster than threads do.
//
// A block's 16 queries may belong to several requests. So forks of one trunk read the pages that they share once.
//
// CHUNK, if not 0, fixes the order of every sum: each CHUNK pages give a result of their own, and these are merged from
// first to last. The bits are then the same whether one block does that or merge_attention does.

#include "attention.cuh"
#include "barrier.cuh"

constexpr int WARPS = 4;

struct __align__(16) Work {
  int pages;                 // where the request's page table starts
  int request;               // -1 for pages that several requests share, which are all full
  int first_page, end_page;  // the last split has room for what a burst adds
  int first_query, queries;  // query i is head i % GROUP of member i / GROUP; a block with none is padding
  int split;                 // its number among the splits of its members
  int settled_pages;         // filled by earlier steps
};

__device__ inline void copy_whole(bf16* tile, const bf16* source, Barrier& barrier) {
#if __CUDA_ARCH__ == 900
  barrier.arrive_expecting(2 * TILE);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(tile)), "l"(source), "n"(2 * TILE), "r"(shared_address(&barrier)), "l"(cache_policy(true))
               : "memory");
#endif
}

// blockIdx.x counts the KV heads of each work in turn. A row of `rows` ends with the request's tokens and context.
extern "C" __global__ void __launch_bounds__(WARPS * 32, HEAD_DIM > 128 ? 1 : 3)
    decode_attention(const bf16* qkv, const bf16* cache, bf16* out, const int4* rows, const int* pages,
                     const Work* work, const Member* members, const int* positions, float* partials) {
  extern __shared__ __align__(128) bf16 tiles[];  // [WARPS][TILE], and later the warps' partial results
  __shared__ Barrier arrived[WARPS];
  __shared__ Member tile_members[16];
  __shared__ __align__(16) float earlier[CHUNK ? 16 : 1][PART];
  let_next_start();
  const Work item = work[blockIdx.x / KV_HEADS];
  if (item.queries <= 0) return;
  const int kv_head = blockIdx.x % KV_HEADS, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  bf16* tile = tiles + warp * TILE;

  auto page_at = [&](int index) { return index < item.end_page ? pages[item.pages + index] : 0; };
  int index = item.first_page + warp, page = page_at(index);
  const int4 row = item.request < 0 ? int4{0, 0, 1, item.end_page * PAGE} : rows[item.request];
  Query queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = lane / 4 + 8 * half, number = item.first_query + query;
    const Member member = query < item.queries ? members[number / GROUP] : Member{-1};
    queries[half] = {member.token, kv_head * GROUP + number % GROUP};
    if (warp == 0 && lane % 4 == 0) tile_members[query] = member;
  }
  if (row.z == 0) return await_inputs();  // it has ended during this burst
  const int end = min(item.end_page, (row.w + PAGE - 1) / PAGE);

  int full_pages = 0, lap = 0;  // that the copy engine takes
#if __CUDA_ARCH__ == 900
  full_pages = min(end, row.w / PAGE);
  if (lane == 0) arrived[warp].start(1), fence_for_engines();
  __syncwarp();
#endif
  auto fetch = [&] {
    const bf16* source = page_of(cache, page, kv_head);
    if (index < full_pages) {
      if (lane == 0) copy_whole(tile, source, arrived[warp]);
    } else if (index < end) {
      start_copy<32>(tile, source, row.w - index * PAGE, lane, true);
    }
    page = page_at(index + WARPS);  // a turn before it is needed
  };
  if (index >= item.settled_pages) await_inputs();
  fetch();
  for (Query& query : queries) query.last_key = query.token < 0 ? 0 : positions[query.token];
  await_inputs();
  Attention attention(qkv, queries);

  for (int chunk = item.first_page;; chunk += CHUNK) {
    const bool last = !CHUNK || chunk + CHUNK >= end;
    for (const int stop = last ? end : chunk + CHUNK; index < stop;) {
      index < full_pages ? arrived[warp].wait(lap++) : await_copies();
      __syncwarp();
      attention.attend<1>(tile, index * PAGE);
      __syncwarp();
      index += WARPS;
      if (index < stop) fetch();
    }

    __syncthreads();
    float* warp_parts = (float*)tiles;  // [WARPS][16][PART]
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = lane / 4 + 8 * half;
      const float denominator = attention.denominator(half);
      if (query >= item.queries) continue;
      float2* part = (float2*)(warp_parts + (warp * 16 + query) * PART);
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) part[i * 4 + lane % 4] = {attention.out[i][2 * half], attention.out[i][2 * half + 1]};
      if (lane % 4 == 0) part[HEAD_DIM / 2] = {attention.peak[half], denominator};
    }
    __syncthreads();

    constexpr int AT_ONCE = 4 * WARPS * 32 / HEAD_DIM;  // queries; a thread takes four features of one
    for (int first = 0; first < item.queries; first += AT_ONCE) {
      const int query = first + 4 * threadIdx.x / HEAD_DIM, feature = 4 * threadIdx.x % HEAD_DIM;
      const bool live = query < min(item.queries, first + AT_ONCE);
      Partial merged;
      if (live && chunk > item.first_page) merged = Partial::load(earlier[query], feature);
      if (CHUNK) __syncthreads();  // a query's peak is read by all of its threads, and written by one
      if (!live) continue;
      merged.take(merge<WARPS>(warp_parts + query * PART, WARPS, 16 * PART, feature));
      const Member member = tile_members[query];
      const int head = kv_head * GROUP + (item.first_query + query) % GROUP;
      if (!last) {
        merged.store(earlier[query], feature);
      } else if (member.splits == 1) {
        merged.finish(Query{member.token, head}.out(out), feature);
      } else {
        merged.store(partials + ((long long)(member.first_slot + item.split) * HEADS + head) * PART, feature);
      }
    }
    if (last) return;
    fence_for_engines();
    __syncthreads();
    fetch();
    attention.restart();
  }
}

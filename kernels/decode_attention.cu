// Attention for requests with one new token, or a few. This is bound by reading the cache, so the work is cut along the
// keys: the host splits each request in proportion to its length, and a block takes one split of one KV head. Within it,
// each of STRANDS strands takes every STRANDS-th page through buffers of its own. While one computes, the others on its
// multiprocessor keep the memory busy. The strands' results are merged in shared memory, and the splits' by
// merge_attention. On Hopper a full page is one request to the copy engine, which reads 6% faster than threads do.
//
// A block has TILES tiles of 16 queries, which may belong to several requests, and a strand has a warp for each. So a
// request's drafts read its pages once between them, and so do the forks of one trunk. More tiles leave room for fewer
// strands, so each then has two buffers.
//
// CHUNK, if not 0, fixes the order of every sum: each CHUNK pages give a result of their own, and these are merged from
// first to last. The bits are then the same whether one block does that or merge_attention does.

#include "attention.cuh"
#include "barrier.cuh"

static_assert(TILES == 1 || !CHUNK);  // the sums depend on the strands
constexpr int STRANDS = TILES == 1 ? 4 : 2, STAGES = 4 / STRANDS;
constexpr int THREADS = 32 * STRANDS * TILES, QUERIES = 16 * TILES, BUFFERS = STAGES * STRANDS;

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
  barrier.copy(shared_address(tile), source, 2 * TILE, true);
#endif
}

// blockIdx.x counts the KV heads of each work in turn. A row of `rows` ends with the request's tokens and context.
extern "C" __global__ void __launch_bounds__(THREADS, HEAD_DIM > 128 ? 1 : 12 / (STRANDS * TILES))
    decode_attention(const bf16* qkv, const bf16* cache, bf16* out, const int4* rows, const int* pages,
                     const float* sinks, const Work* work, const Member* members, const int* positions,
                     const unsigned* skips, float* partials) {
  extern __shared__ __align__(128) bf16 tiles[];  // [BUFFERS][TILE], and later the strands' partial results
  __shared__ Barrier arrived[BUFFERS];
  __shared__ Member tile_members[QUERIES];
  __shared__ __align__(16) float earlier[CHUNK ? QUERIES : 1][PART];
  let_next_start();
  const Work item = work[blockIdx.x / KV_HEADS];
  if (item.queries <= 0) return;
  const int kv_head = blockIdx.x % KV_HEADS, lane = threadIdx.x % 32;
  const int strand = threadIdx.x / 32 % STRANDS, tile = TILES > 1 ? threadIdx.x / 32 / STRANDS : 0;
  auto strand_meets = [&] {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < STRANDS; ++i) {  // a barrier named by a variable would reserve all sixteen
      if (TILES > 1 && i == strand) asm volatile("bar.sync %0, %1;" ::"r"(1 + i), "n"(32 * TILES) : "memory");
    }
  };

  auto page_at = [&](int index) { return index < item.end_page ? pages[item.pages + index] : 0; };
  int index = item.first_page + strand, ahead = index, page = page_at(ahead);
  const int4 row = item.request < 0 ? int4{0, 0, 1, item.end_page * PAGE} : rows[item.request];
  Query queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = 16 * tile + 8 * half + lane / 4, number = item.first_query + query;
    const Member member = query < item.queries ? members[number / GROUP] : Member{-1};
    queries[half] = {member.token, kv_head * GROUP + number % GROUP};
    if (strand == 0 && lane % 4 == 0) tile_members[query] = member;
  }
  const int end = min(item.end_page, (row.w + PAGE - 1) / PAGE);
  auto chunk_end = [&](int chunk) { return CHUNK ? min(chunk + CHUNK, end) : end; };
  auto buffer_of = [&](int index) { return unsigned(index - item.first_page) % BUFFERS; };

  int full_pages = 0;  // that the copy engine takes
#if __CUDA_ARCH__ == 900
  full_pages = min(end, row.w / PAGE);
  if (tile == 0 && lane < STAGES) arrived[lane * STRANDS + strand].start(1), fence_for_engines();
  __syncwarp();
#endif
  const bool used = __any_sync(~0u, queries[0].token >= 0 || queries[1].token >= 0);
  const bool any_used = TILES > 1 ? __syncthreads_or(used) : used;
  if (row.z == 0 || !any_used) return await_inputs();  // it has ended during this burst, or has too few drafts

  auto fetch = [&](int stop) {
    if (tile == 0 && ahead < stop) {
      const bf16* source = page_of(cache, page, kv_head);
      bf16* target = tiles + buffer_of(ahead) * TILE;
      if (ahead >= full_pages) {
        start_copy<32>(target, source, row.w - ahead * PAGE, lane, true);
      } else if (lane == 0) {
        copy_whole(target, source, arrived[buffer_of(ahead)]);
      }
      page = page_at(ahead += STRANDS);  // a turn before it is needed
    }
    if (STAGES > 1) asm volatile("cp.async.commit_group;");
  };
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) {
    if (ahead >= item.settled_pages && ahead < end) await_inputs();
    fetch(chunk_end(item.first_page));
  }
  for (Query& query : queries) {
    if (query.token >= 0) query.last_key = positions[query.token], query.skips = skips[query.token];
  }
  const float2 sunk = Attention::sinks_of(item.split == 0 && strand == 0 ? sinks : nullptr, queries);
  await_inputs();
  Attention attention(qkv, queries);
  attention.sink(sunk);

  for (int chunk = item.first_page;; chunk += CHUNK) {
    const int stop = chunk_end(chunk);
    const bool last = stop == end;
    for (; index < stop; index += STRANDS) {
      if (index < full_pages) {
        arrived[buffer_of(index)].wait(unsigned(index - item.first_page) / BUFFERS);
        __syncwarp();
      } else {
        if (STAGES == 1) await_copies();
        if (STAGES > 1) asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        strand_meets();
      }
      if (TILES == 1 || used) attention.attend<1>(tiles + buffer_of(index) * TILE, index * PAGE);
      strand_meets();
      fetch(stop);
    }

    __syncthreads();
    float* strand_parts = (float*)tiles;  // [STRANDS][QUERIES][PART]
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = 16 * tile + 8 * half + lane / 4;
      const float denominator = attention.denominator(half);
      if (tile_members[query].token < 0) continue;
      float2* part = (float2*)(strand_parts + (strand * QUERIES + query) * PART);
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) {
        part[i * 4 + lane % 4] = {attention.out[i][2 * half], attention.out[i][2 * half + 1]};
      }
      if (lane % 4 == 0) part[HEAD_DIM / 2] = {attention.peak[half], denominator};
    }
    __syncthreads();
    if (TILES > 1) __syncthreads();  // after named barriers, compute-sanitizer reports races across a single one

    // A thread takes four features of a query, and does so for AHEAD queries at a time.
    constexpr int AT_ONCE = 4 * THREADS / HEAD_DIM, AHEAD = TILES > 1 ? 4 : 1;
    const int feature = 4 * threadIdx.x % HEAD_DIM;
    for (int first = 0; first < item.queries; first += AHEAD * AT_ONCE) {
      auto query_at = [&](int i) { return first + i * AT_ONCE + 4 * threadIdx.x / HEAD_DIM; };
      auto is_live = [&](int i) {
        return 4 * threadIdx.x < AT_ONCE * HEAD_DIM && query_at(i) < item.queries && tile_members[query_at(i)].token >= 0;
      };
      Partial merged[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        if (CHUNK && chunk > item.first_page && is_live(i)) merged[i] = Partial::load(earlier[query_at(i)], feature);
        merged[i].take(merge<STRANDS>(strand_parts + min(query_at(i), QUERIES - 1) * PART, STRANDS, QUERIES * PART, feature));
      }
      if (CHUNK) __syncthreads();  // a query's peak is read by all of its threads, and written by one
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        if (!is_live(i)) continue;
        const Member member = tile_members[query_at(i)];
        const int head = kv_head * GROUP + (item.first_query + query_at(i)) % GROUP;
        if (!last) {
          merged[i].store(earlier[query_at(i)], feature);
        } else if (member.splits == 1) {
          merged[i].finish(Query{member.token, head}.out(out), feature);
        } else {
          merged[i].store(partials + ((long long)(member.first_slot + item.split) * HEADS + head) * PART, feature);
        }
      }
    }
    if (last) return;
    fence_for_engines();
    __syncthreads();
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) fetch(chunk_end(chunk + CHUNK));
    attention.restart();
  }
}

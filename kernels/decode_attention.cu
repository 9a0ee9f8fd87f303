// Attention for requests with one new token, or a few under speculation. This is bound by reading the cache, so the
// work is cut along the keys: the host splits each request in proportion to its length, a block takes one split of
// one KV head, and each of its warps streams every fourth page through a ring of its own, with no barrier.
// The warps' results are merged in shared memory, and the splits' by whichever block of the request ends last.
//
// The host lists the work as (request, split, splits), padded with request -1. blockIdx.y is the KV head and
// blockIdx.z the tile of 16 queries. Blocks of one head run together, so forks find their shared pages in L2.

#include "attention.cuh"

constexpr int WARPS = 4;
constexpr int PART = HEAD_DIM + 2;  // a query's partial result: its weighted values, its peak and its denominator

// Merges partial results `stride` apart. Gives two features from `feature` on, the peak and the denominator.
template <typename Load>
__device__ inline float4 merge(const float* parts, int count, long long stride, int feature, Load load) {
  constexpr int AHEAD = 8;  // loads in flight
  float4 merged = {0, 0, -1e30f, 0};
  for (int first = 0; first < count; first += AHEAD) {
    float2 values[AHEAD], softmax[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const float* part = parts + min(first + i, count - 1) * stride;
      values[i] = load((const float2*)(part + feature)), softmax[i] = load((const float2*)(part + HEAD_DIM));
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (first + i >= count) break;
      const float peak = fmaxf(merged.z, softmax[i].x);
      const float old = Attention::power_of_two(merged.z - peak), mine = Attention::power_of_two(softmax[i].x - peak);
      merged = {merged.x * old + values[i].x * mine, merged.y * old + values[i].y * mine, peak,
                merged.w * old + softmax[i].y * mine};
    }
  }
  return merged;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    decode_attention(const bf16* qkv, const bf16* cache, bf16* out, const int4* rows, const int* pages,
                     const int4* work, float* partials, int* arrivals) {
  extern __shared__ __align__(16) bf16 tiles[];  // [WARPS][STAGES][TILE], and later the warps' partial results
  await_inputs();
  const int4 item = work[blockIdx.x];
  if (item.x < 0) return;
  const Request request = read_request(rows, pages, item.x);
  const int kv_head = blockIdx.y, first_query = blockIdx.z * 16, queries = min(request.queries - first_query, 16);
  if (queries <= 0) return;

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, split = item.y, splits = item.z;
  const int all_pages = (request.context + PAGE - 1) / PAGE;
  const int first = all_pages * split / splits + warp, end = all_pages * (split + 1) / splits;
  bf16* ring = tiles + warp * STAGES * TILE;

  // Each page's number is loaded a turn before its copy starts.
  int fetching = first, page = fetching < end ? request.pages[fetching] : 0;
  auto fetch = [&](int stage) {
    if (fetching < end) start_copy<32>(ring + stage * TILE, cache, page, kv_head, request.context - fetching * PAGE, lane);
    commit_copies();
    fetching += WARPS;
    if (fetching < end) page = request.pages[fetching];
  };
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage);
  Attention attention(qkv, request, kv_head, first_query);
  for (int index = first, stage = 0; index < end; index += WARPS, stage = (stage + 1) % STAGES) {
    await_copies<STAGES - 1>();
    __syncwarp();
    attention.attend<1>(ring + stage * TILE, index * PAGE);
    __syncwarp();
    fetch(stage);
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

  const long long slot = (blockIdx.z * gridDim.y + kv_head) * (long long)gridDim.x + blockIdx.x - split;
  float* split_parts = partials + slot * 16 * PART;  // [splits][16][PART]
  auto finish = [&](int query, int feature, float4 merged) {
    output_row(out, request, kv_head, first_query + query)[feature / 2] = pack(merged.x / merged.w, merged.y / merged.w);
  };
  for (int i = 2 * threadIdx.x; i < queries * HEAD_DIM; i += 2 * WARPS * 32) {
    const int query = i / HEAD_DIM, feature = i % HEAD_DIM;
    const float4 merged = merge(warp_parts + query * PART, WARPS, 16 * PART, feature, [](const float2* p) { return *p; });
    if (splits == 1) {
      finish(query, feature, merged);
    } else {
      float2* part = (float2*)(split_parts + (split * 16 + query) * PART);
      part[feature / 2] = {merged.x, merged.y};
      if (feature == 0) part[HEAD_DIM / 2] = {merged.z, merged.w};
    }
  }
  if (splits == 1) return;

  __threadfence();
  __syncthreads();
  // The counter wraps to 0 with the last arrival, ready for the next launch.
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc((unsigned*)arrivals + slot, splits - 1) == splits - 1)) return;
  __threadfence();
  for (int i = 2 * threadIdx.x; i < queries * HEAD_DIM; i += 2 * WARPS * 32) {
    const int query = i / HEAD_DIM, feature = i % HEAD_DIM;
    finish(query, feature, merge(split_parts + query * PART, splits, 16 * PART, feature, [](const float2* p) { return __ldcg(p); }));
  }
}

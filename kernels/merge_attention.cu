// Merges the partial results that decode_attention leaves for a request whose keys it has split.
//
// This is bound by the wait for memory, so all loads of a query are in flight together: a lane takes four features, and
// where a step has few queries, `sharing` warps divide the splits of each. `splits` has, for each request, its place
// among the partial results and its number of splits; one with fewer than two needs nothing.

#include "attention.cuh"

constexpr int WARPS = 8, TURNS = (HEAD_DIM + 127) / 128;

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    merge_attention(const float* partials, bf16* out, const int4* rows, const int2* splits, int work, int width,
                    int sharing) {
  __shared__ __align__(16) float shares[WARPS][PART];
  let_next_start();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, share = warp % sharing;
  const int index = (blockIdx.y * WARPS + warp) / sharing;
  const int kv_head = index / (width * GROUP), query = index % (width * GROUP);
  const int2 own = splits[blockIdx.x];
  const Request request = read_request(rows, nullptr, blockIdx.x);
  await_inputs();
  if (own.y < 2) return;
  const bool live = kv_head < KV_HEADS && query < request.queries;
  const float* parts = partials + partial_row(work, kv_head, query, own.x + share) * PART;
  const int count = (own.y - share + sharing - 1) / sharing;

  for (int turn = 0; turn < TURNS; ++turn) {
    const int feature = turn * 128 + lane * 4;
    const bool mine = live && feature < HEAD_DIM;
    Partial merged;
    if (mine) merged = merge<16>(parts, count, sharing * 16 * PART, feature);
    if (sharing > 1) {
      if (mine) merged.store(shares[warp], feature);
      __syncthreads();
      if (mine && share == 0) merged = merge<WARPS>(shares[warp], sharing, PART, feature);
      __syncthreads();
    }
    if (mine && share == 0) merged.finish(out, request, kv_head, query, feature);
  }
}

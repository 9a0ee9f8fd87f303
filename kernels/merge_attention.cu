// Merges the partial results that decode_attention leaves for a token whose keys it has split.
//
// This is bound by the wait for memory, so all loads of a query are in flight together: a lane takes four features, and
// where a step has few queries, `sharing` warps divide the splits of each. blockIdx.x picks the token.

#include "attention.cuh"

constexpr int WARPS = 8, TURNS = (HEAD_DIM + 127) / 128;

extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
    merge_attention(const float* partials, bf16* out, const Member* members, int sharing) {
  __shared__ __align__(16) float shares[WARPS][PART];
  let_next_start();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, share = warp % sharing;
  const int head = (blockIdx.y * WARPS + warp) / sharing;
  const Member member = members[blockIdx.x];
  await_inputs();
  if (member.splits < 2 || member.token < 0) return;
  const float* parts = partials + ((long long)(member.first_slot + share) * HEADS + head) * PART;
  const int count = (member.splits - share + sharing - 1) / sharing;

  for (int turn = 0; turn < TURNS; ++turn) {
    const int feature = turn * 128 + lane * 4;
    const bool mine = head < HEADS && feature < HEAD_DIM;
    Partial merged;
    if (mine) merged = merge<16>(parts, count, sharing * HEADS * PART, feature);
    if (sharing > 1) {
      if (mine) merged.store(shares[warp], feature);
      __syncthreads();
      if (mine && share == 0) merged = merge<WARPS>(shares[warp], sharing, PART, feature);
      __syncthreads();
    }
    if (mine && share == 0) merged.finish(Query{member.token, head}.out(out), feature);
  }
}

// Drafts from a request's own text; thinklab/engine/drafts.py makes the same ones on the host, and explains the vote.
//
// A block takes a row. The text comes from the cache, where embed leaves each token beside its keys. So there is no
// index to keep up, and a fork has its trunk's text. Votes are whole numbers, so their order does not matter.

#include "common.cuh"

constexpr int THREADS = 1024, WINDOW = 8192, OWN = WINDOW / THREADS, MOST_DRAFTS = 15;
constexpr int LONGEST_MATCH = 15, NEAR = 64, BINS = 2048;
constexpr float DOUBT = 2.25f;

// What the threads of a warp, and then the warps, have to say. The best voter has the most votes on its side, then the
// longest match, then the latest place.
struct Poll {
  unsigned total, votes, voter;

  __device__ Poll across_warp() const {
    const unsigned most = __reduce_max_sync(~0u, votes);
    return {__reduce_add_sync(~0u, total), most, __reduce_max_sync(~0u, votes == most ? voter : 0)};
  }
};

// A row has `width` - 1 drafts. Each has the chance that it and all before it are right, or 0 if it is not to be used.
extern "C" __global__ void __launch_bounds__(THREADS)
    draft(const int* cached_tokens, const int* pages, const int4* rows, const long long* tokens, const bool* stop_flags,
          const int* counts, const int* remaining, long long* drafts, float* chances, int width, float least_chance) {
  extern __shared__ unsigned voters[];  // [WINDOW] of match * WINDOW + place, or 0 for one that has been outvoted
  __shared__ int text[WINDOW + MOST_DRAFTS], voter_count;
  __shared__ unsigned votes[BINS];
  __shared__ Poll polls[THREADS / 32];
  let_next_start();
  for (int i = threadIdx.x; i < BINS; i += THREADS) votes[i] = 0;
  if (threadIdx.x == 0) voter_count = 0;
  __syncthreads();
  await_inputs();
  const int row = blockIdx.x, context = rows[row].w, last = min(context, WINDOW) - 1;
  const int most = min(width, remaining[row] - counts[row]) - 1;
  const int* table = pages + rows[row].x;
  drafts += row * (width - 1), chances += row * (width - 1);
  if (threadIdx.x < width - 1) chances[threadIdx.x] = 0;
  if (stop_flags[row]) return;

  int own[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int position = context - 1 - last + i * THREADS + threadIdx.x;
    own[i] = position < context - 1 ? cached_tokens[table[position / PAGE] * PAGE + position % PAGE] : -1;
  }
  const int newest = (int)tokens[row];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int at = i * THREADS + threadIdx.x;
    text[at] = at == last ? newest : own[i];
    if (own[i] == newest) voters[atomicAdd(&voter_count, 1)] = WINDOW + at;
  }
  __syncthreads();

  auto each_voter = [&](auto visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < voter_count; i += THREADS) {
      if (voters[i]) visit(voters[i], voters[i] % WINDOW);
    }
  };
  auto weight = [&](unsigned voter) {
    const unsigned match = voter / WINDOW;
    return match * match * match * match * ((WINDOW + NEAR) / (last - voter % WINDOW + NEAR));
  };
  each_voter([&](unsigned& voter, int at) {
    for (int back = 1; back < LONGEST_MATCH && back <= at && text[at - back] == text[last - back]; ++back) voter += WINDOW;
  });
  float chance = 1;
  for (int depth = 1; depth <= most; ++depth) {
    auto bin = [&](int at) { return votes + (unsigned)text[at + depth] % BINS; };
    Poll poll = {};
    each_voter([&](unsigned voter, int at) { poll.total += weight(voter), atomicAdd(bin(at), weight(voter)); });
    __syncthreads();
    each_voter([&](unsigned voter, int at) {
      const unsigned mine = *bin(at);
      if (mine > poll.votes || (mine == poll.votes && voter > poll.voter)) poll.votes = mine, poll.voter = voter;
    });
    poll = poll.across_warp();
    if (threadIdx.x % 32 == 0) polls[threadIdx.x / 32] = poll;
    __syncthreads();
    poll = polls[threadIdx.x % 32].across_warp();
    if (!poll.total) return;
    const int token = text[poll.voter % WINDOW + depth];
    chance *= poll.votes / (poll.total + DOUBT * weight(poll.voter) / (poll.voter / WINDOW));
    if (chance < least_chance) return;
    if (threadIdx.x == 0) drafts[depth - 1] = text[last + depth] = token, chances[depth - 1] = chance;
    each_voter([&](unsigned& voter, int at) {
      *bin(at) = 0;
      voter = text[at + depth] == token ? min(voter + WINDOW, LONGEST_MATCH * WINDOW + at) : 0;
    });
    __syncthreads();
  }
}

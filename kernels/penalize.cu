// Biases, then the repetition and presence penalties, in place; thinklab/engine/penalties.py gives the same logits.
//
// The host lists each row's distinct tokens once for a whole burst, so the work does not grow with the vocabulary. The
// few tokens since then, those of the burst so far and the drafts that lead to this place, are checked against that
// list, so that every logit is changed once.
//
// A bias begins and grows by the draw's position. It does not end here: the host drops what follows the closing marker.

#include "branches.cuh"
#include "common.cuh"

constexpr int THREADS = 256;  // as many as a row may have tokens in a burst

template <typename Change>
__device__ inline void change_once(const int* first, const int* last, const int* recent, int count, Change change) {
  __shared__ int listed[THREADS];
  listed[threadIdx.x] = 0;
  __syncthreads();
  for (const int* at = first + threadIdx.x; at < last; at += THREADS) {
    const int token = *at;
    for (int i = 0; i < count; ++i) {
      if (recent[i] == token) listed[i] = 1;
    }
    change(token);
  }
  __syncthreads();
  bool is_new = threadIdx.x < count && !listed[threadIdx.x];
  for (int i = 0; is_new && i < threadIdx.x; ++i) is_new = recent[i] != recent[threadIdx.x];
  if (is_new) change(recent[threadIdx.x]);
  __syncthreads();
}

// A block takes one draw. `places` and `skips` are as in sample.cu.
extern "C" __global__ void __launch_bounds__(THREADS)
    penalize(float* all_logits, const float* repetitions, const float* presences, const int* starts, const int* tokens,
             const int4* bias_rows, const int2* bias_entries, const bool* stop_flags, const int* counts,
             const int2* drawn_history, const long long* drafts, const int* places, const unsigned* skips,
             int vocabulary, int width, int history) {
  __shared__ int recent[THREADS];
  let_next_start();
  await_inputs();
  const int place = places ? places[blockIdx.x] : blockIdx.x, row = place / width;
  if (place < 0 || stop_flags[row]) return;
  const int emitted = counts[row], count = emitted + place % width;
  if (threadIdx.x < emitted) {
    recent[threadIdx.x] = drawn_history[row * history + threadIdx.x].y;
  } else if (threadIdx.x < count) {  // a draft on another branch gives way to this place's own, which counts only once
    const bool skipped = skips[blockIdx.x] >> (count - 1 - threadIdx.x) & 1;
    recent[threadIdx.x] = (int)drafts[row * (width - 1) + (skipped ? count - 1 : threadIdx.x) - emitted];
  }
  float* logits = all_logits + (long long)blockIdx.x * vocabulary;
  const int4 bias = bias_rows[row];  // its entries' range, the tokens since it began, and the length of its ramp
  const int elapsed = bias.z + emitted + along_branch(place % width, places ? skips[blockIdx.x] : 0);
  const float share = elapsed < bias.w ? __fdiv_rn(elapsed, bias.w) : 1;
  for (int i = bias.x + threadIdx.x; elapsed >= 0 && i < bias.y; i += THREADS) {
    const int2 entry = bias_entries[i];
    logits[entry.x] += __fmul_rn(__int_as_float(entry.y), share);  // not fused, so that it rounds as on the host
  }
  const float repetition = repetitions[row], presence = presences[row];
  const int* ends = starts + 2 * row;
  if (repetition != 1) {
    change_once(tokens + ends[0], tokens + ends[1], recent, count, [&](int token) {
      logits[token] = logits[token] > 0 ? __fdiv_rn(logits[token], repetition) : logits[token] * repetition;
    });
  }
  if (presence != 0) {
    change_once(tokens + ends[1], tokens + ends[2], recent, count, [&](int token) { logits[token] -= presence; });
  }
}

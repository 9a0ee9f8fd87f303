// Picks each token's experts from the router's logits, and enters the token in their lists (see routing.cuh).
//
// A warp takes a token. The CHOSEN highest of softmax plus `bias` win, and their weights are the softmax without it,
// divided by their sum or by `least_sum` unless that is negative. A token's other slots hold the shared experts, which
// follow the ROUTED ones. They weigh 1, or with SHARED_GATE the sigmoid of one more logit. A token whose row is -1 is
// padding, and goes to no expert.

#include "common.cuh"
#include "routing.cuh"

constexpr int OWN = (ROUTED + 31) / 32;  // experts of a lane

extern "C" __global__ void route(const float* logits, const float* bias, const int* token_rows, float* weights,
                                 Routing routing, int tokens, int tile_tokens, float least_sum) {
  let_next_start();
  const int token = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= tokens || token_rows[token] < 0) return await_inputs();
  float offsets[OWN], chances[OWN], peak = minus_infinity(), total = 0;
  for (int i = 0; i < OWN; ++i) offsets[i] = bias && i * 32 + lane < ROUTED ? bias[i * 32 + lane] : 0;
  await_inputs();
  logits += token * (ROUTED + SHARED_GATE);
  float weight = SHARED_GATE ? sigmoid(logits[ROUTED]) : 1, sum = 0;
  for (int i = 0; i < OWN; ++i) {
    chances[i] = i * 32 + lane < ROUTED ? logits[i * 32 + lane] : minus_infinity();
    peak = fmaxf(peak, chances[i]);
  }
  for (int gap = 16; gap > 0; gap /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
  for (int i = 0; i < OWN; ++i) total += chances[i] = __expf(chances[i] - peak);
  total = warp_sum(total);

  unsigned keys[OWN];  // 0 once taken; even NaN logits thus give distinct experts, so no list overflows
  for (int i = 0; i < OWN; ++i) {
    chances[i] /= total;
    keys[i] = i * 32 + lane < ROUTED ? max(ordered(chances[i] + offsets[i]), 1u) : 0;
  }
  int expert = ROUTED + lane - CHOSEN;  // lane j ends up with slot j
  for (int slot = 0; slot < CHOSEN; ++slot) {
    unsigned key = 0;
    int best = 0;
    float chance = 0;
    for (int i = 0; i < OWN; ++i) {
      if (keys[i] > key) key = keys[i], best = i * 32 + lane, chance = chances[i];
    }
    const int winner = __reduce_min_sync(~0u, key == __reduce_max_sync(~0u, key) ? best : ROUTED);
    sum += chance = __shfl_sync(~0u, chance, winner % 32);
    for (int i = 0; i < OWN; ++i) keys[i] = i * 32 + lane == winner ? 0 : keys[i];
    if (lane == slot) expert = winner, weight = chance;
  }
  if (lane >= routing.slots) return;

  const int pair = token * routing.slots + lane, place = atomicAdd(routing.counts + expert, 1);
  weights[pair] = lane < CHOSEN && least_sum >= 0 ? weight / fmaxf(sum, least_sum) : weight;
  routing.pairs[expert * routing.capacity + place] = pair;
  if (place % tile_tokens == 0) routing.tiles[atomicAdd(routing.counts + routing.experts, 1)] = {expert, place};
}

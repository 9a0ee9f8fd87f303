// Adds each token's weighted results of its experts to the residual stream, in the order of its slots, and begins the
// norm that follows (see gained.cuh) unless `gain` is null. blockIdx.x picks the token, and a thread takes four features.

#include "gained.cuh"

extern "C" __global__ void add_experts(float* x, const bf16* results, const float* weights, const int* token_rows,
                                       const bf16* gain, Gained gained, int hidden) {
  let_next_start();
  const int feature = 4 * (blockIdx.y * blockDim.x + threadIdx.x), at = min(feature, hidden - 4);
  const long long token = blockIdx.x;
  const bool live = feature < hidden && token_rows[token] >= 0;
  const float4 gains = gain ? unpack(*(const uint2*)(gain + at)) : float4{};
  await_inputs();
  float4 sum = {};
  if (live) {
    float4* own = (float4*)(x + token * hidden + at);
    sum = *own;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const float4 v = unpack(*(const uint2*)(results + (token * SLOTS + slot) * hidden + at));
      const float weight = weights[token * SLOTS + slot];
      sum = {fmaf(v.x, weight, sum.x), fmaf(v.y, weight, sum.y), fmaf(v.z, weight, sum.z), fmaf(v.w, weight, sum.w)};
    }
    *own = sum;
  }
  if (gain) gained.store(live, token, feature, hidden, sum, gains);
}

// An RMS norm in two halves, so that it needs no kernel of its own. Whoever writes the residual stream also writes it
// times the norm's gain, and the sum of squares of each 64 features. The linear layer that follows scales its result.

#include "common.cuh"

struct Gained {
  bf16* values;    // [token][hidden]
  float* squares;  // [token][groups(hidden)]; the padding stays 0

  __device__ static int groups(int hidden) { return (hidden + 255) / 256 * 4; }

  // Whole warps call this, each lane with the four features after those of the lane before.
  __device__ void store(bool live, long long token, int feature, int hidden, float4 x, float4 gain) const {
    const float sum = warp_sum<16>(live ? fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, __fmul_rn(x.w, x.w)))) : 0.f);
    if (!live) return;
    *(uint2*)(values + token * hidden + feature) = pack({x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w});
    if (feature % 64 == 0) squares[token * groups(hidden) + feature / 64] = sum;
  }
};

// The second half: a token's scale. Whole warps call this, four neighbouring lanes for each token.
__device__ inline float norm_scale(const float* squares, bool live, long long token, int hidden, float eps) {
  const int quads = live ? Gained::groups(hidden) / 4 : 0;
  float sum = 0;
  for (int first = threadIdx.x % 4; first < quads; first += 16) {
    float4 v[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + 4 * i < quads) v[i] = ((const float4*)squares)[token * quads + first + 4 * i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += (v[i].x + v[i].y) + (v[i].z + v[i].w);
  }
  return rsqrtf(warp_sum<4>(sum) / hidden + eps);
}

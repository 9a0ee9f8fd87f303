// What the linear kernel does with its results. OUTPUT picks one of these.
//
// A thread has the same four outputs, from `feature` on, of several tokens. It makes one `Output` before its inputs are
// ready, calls `fetch` for a token a while before it has that token's results, and then calls `store`. Whole warps do
// so, also for tokens and features beyond the end, for which `live` is false. `index` counts the block's own tokens.

#include "branches.cuh"
#include "gained.cuh"

#define STORE_BFLOAT16 0
#define STORE_FLOAT32 1
#define SWIGLU 2
#define ADD_TO_RESIDUAL 3
#define ROPE_AND_CACHE 4

#if OUTPUT == ADD_TO_RESIDUAL

// Adds to the residual stream, and begins the norm that follows unless `gain` is null.
struct Output {
  struct Arguments {
    float* x;
    const bf16* gain;
    Gained gained;
  } to;
  int feature, outputs;
  float4 gain = {};

  __device__ Output(Arguments to, int feature, int outputs, int, int) : to(to), feature(feature), outputs(outputs) {
    if (to.gain && feature < outputs) gain = unpack(*(const uint2*)(to.gain + feature));
  }

  __device__ float4 fetch(bool live, long long token) const {
    return live ? *(const float4*)(to.x + token * outputs + feature) : float4{};
  }

  __device__ void store(bool live, long long token, int, float4 v, float4 x) const {
    x = {x.x + v.x, x.y + v.y, x.z + v.z, x.w + v.w};
    if (live) *(float4*)(to.x + token * outputs + feature) = x;
    if (to.gain) to.gained.store(live, token, feature, outputs, x, gain);
  }
};

#elif OUTPUT == ROPE_AND_CACHE

// The work of rope_and_cache.cu, for heads whose size is a power of two up to 128, so that each lies within one warp.
struct Output {
  struct Arguments {
    bf16 *queries, *cache;
    const bf16 *q_norm, *k_norm;
    const float* frequencies;
    const int *token_rows, *positions;
    const unsigned* skips;
    const int* pages;
    const int4* rows;
    float rope_scale, eps;
  } to;
  int feature, outputs;
  float4 gain = {1, 1, 1, 1}, frequencies;

  // Each token's page, or -1 for padding, its position in the cache, and that for RoPE.
  __device__ static int3& place(int index) {
    __shared__ int3 places[TOKENS];
    return places[index];
  }

  __device__ Output(Arguments to, int feature, int outputs, int first_token, int tokens)
      : to(to), feature(feature), outputs(outputs) {
    const bf16* norm = feature < HEADS * HEAD_DIM ? to.q_norm : to.k_norm;
    if (norm) gain = unpack(*(const uint2*)(norm + feature % HEAD_DIM));
    frequencies = *(const float4*)(to.frequencies + feature % (HEAD_DIM / 2));
    if (threadIdx.x < tokens) {
      const int row = to.token_rows[first_token + threadIdx.x], position = to.positions[first_token + threadIdx.x];
      const int turned = along_branch(position, to.skips[first_token + threadIdx.x]);
      place(threadIdx.x) = {row < 0 ? -1 : to.pages[to.rows[row].x + position / PAGE], position, turned};
    }
  }

  __device__ float4 fetch(bool, long long) const { return {}; }

  __device__ float rotated(float x, float frequency, int position) const {
    const float other = __shfl_xor_sync(~0u, x, HEAD_DIM / 8), angle = __fmul_rn(position, frequency);
    const float turns = rintf(angle * 0.15915494f);
    const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));  // 2 pi, in two parts
    const float sine = feature % HEAD_DIM < HEAD_DIM / 2 ? -__sinf(rest) : __sinf(rest);
    return fmaf(x, __cosf(rest), __fmul_rn(other, sine)) * to.rope_scale;
  }

  __device__ void store(bool live, long long token, int index, float4 v, float4) const {
    const int3 own = live ? place(index) : int3{-1, 0, 0};
    const int head = feature / HEAD_DIM - HEADS, position = own.y;
    const float squares = warp_sum<HEAD_DIM / 4>(fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, __fmul_rn(v.w, v.w)))));
    const float scale = to.q_norm ? rsqrtf(fmaf(squares, 1.f / HEAD_DIM, to.eps)) : 1.f;
    const float4 turned = {
        rotated(v.x * scale * gain.x, frequencies.x, own.z), rotated(v.y * scale * gain.y, frequencies.y, own.z),
        rotated(v.z * scale * gain.z, frequencies.z, own.z), rotated(v.w * scale * gain.w, frequencies.w, own.z)};
    if (own.x < 0) return;
    const long long slab = ((long long)own.x * KV_HEADS + head % KV_HEADS) * 2 + head / KV_HEADS;
    const bool stays = head < 0 || !to.cache;
    bf16* target = stays ? to.queries + token * outputs + feature
                         : to.cache + (slab * PAGE + position % PAGE) * HEAD_DIM + in_row<HEAD_DIM>(position, feature % HEAD_DIM);
    *(uint2*)target = pack(head < KV_HEADS ? turned : v);
  }
};

#else

// A plain store. With SWIGLU a thread has two gates and then their two ups, and so two outputs.
struct Output {
  struct Arguments {
    void* out;
#if OUTPUT == SWIGLU
    float slope, limit;  // of `Clamp` in thinklab/engine/config.py, or 0 for the plain activation
#endif
  } to;
  int feature, outputs;

  __device__ Output(Arguments to, int feature, int outputs, int, int) : to(to), feature(feature), outputs(outputs) {}

  __device__ float4 fetch(bool, long long) const { return {}; }

  __device__ void store(bool live, long long token, int, float4 v, float4) const {
    const long long at = token * outputs + feature;
    if (!live) return;
#if OUTPUT == SWIGLU
    auto gated = [&](float gate, float up) {
      if (to.limit == 0) return silu(gate) * up;
      gate = gate > to.limit ? to.limit : gate;  // fminf would hide a NaN
      return gate * sigmoid(to.slope * gate) * (fminf(fmaxf(up, -to.limit), to.limit) + 1);
    };
    *(unsigned*)((bf16*)to.out + at) = pack(gated(v.x, v.z), gated(v.y, v.w));
#else
    if (OUTPUT == STORE_BFLOAT16) {
      *(uint2*)((bf16*)to.out + at) = pack(v);
    } else if (outputs % 4 == 0) {
      *(float4*)((float*)to.out + at) = v;
    } else {  // a vocabulary may have any size
      const float values[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (feature + i < outputs) ((float*)to.out)[at + i] = values[i];
      }
    }
#endif
  }
};

#endif

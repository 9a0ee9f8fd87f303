// All that stands between the QKV product and attention, in one pass: the bias and the norm of each Q and K head
// (where the model has them), RoPE, and the write of K and V into their page. Q is rotated in place. So are
// K and V in a windowed layer, whose `cache` is null.
//
// A block takes a token and works out its angles once; a warp takes a head. A token whose row is -1 is padding.

#include "branches.cuh"
#include "common.cuh"

constexpr int HALF = HEAD_DIM / 2, ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr int TURNS = (HALF / 2 + 31) / 32;  // a lane holds two neighbouring features of each half in each turn

extern "C" __global__ void __launch_bounds__(1024)
    rope_and_cache(bf16* qkv, bf16* cache, const bf16* q_norm, const bf16* k_norm, const float* frequencies,
                   const int* token_rows, const int* positions, const unsigned* skips, const int* pages,
                   const int4* rows, float rope_scale, float eps, const bf16* bias) {
  __shared__ float cosines[HALF], sines[HALF];
  let_next_start();
  const int row = token_rows[blockIdx.x], position = positions[blockIdx.x], lane = threadIdx.x % 32;
  if (row < 0) return await_inputs();
  const long long page = pages[rows[row].x + position / PAGE];
  for (int i = threadIdx.x; i < HALF; i += blockDim.x) {
    float sine, cosine;
    sincosf(along_branch(position, skips[blockIdx.x]) * frequencies[i], &sine, &cosine);
    cosines[i] = cosine * rope_scale, sines[i] = sine * rope_scale;
  }
  __syncthreads();
  await_inputs();

  for (int head = threadIdx.x / 32; head < ALL_HEADS; head += blockDim.x / 32) {
    unsigned* source = (unsigned*)(qkv + ((long long)blockIdx.x * ALL_HEADS + head) * HEAD_DIM);
    const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const long long slab = (page * KV_HEADS + (head - HEADS) % KV_HEADS) * 2 + is_value;
    const bool stays = is_query || !cache;
    unsigned* target = stays ? source : (unsigned*)(cache + (slab * PAGE + position % PAGE) * HEAD_DIM);
    const unsigned* norm = is_value ? nullptr : (const unsigned*)(is_query ? q_norm : k_norm);

    float2 low[TURNS] = {}, high[TURNS] = {};
    float squares = 0;
    for (int turn = 0, i = lane; turn < TURNS; ++turn, i += 32) {
      if (i < HALF / 2) low[turn] = unpack(source[i]), high[turn] = unpack(source[HALF / 2 + i]);
      float2 &a = low[turn], &b = high[turn];
      if (bias && i < HALF / 2) {
        const unsigned* own = (const unsigned*)(bias + head * HEAD_DIM);
        const float2 add_a = unpack(own[i]), add_b = unpack(own[HALF / 2 + i]);
        a = {a.x + add_a.x, a.y + add_a.y}, b = {b.x + add_b.x, b.y + add_b.y};
      }
      squares += a.x * a.x + a.y * a.y + b.x * b.x + b.y * b.y;
    }
    const float scale = norm ? rsqrtf(warp_sum(squares) / HEAD_DIM + eps) : 1.f;
    for (int turn = 0, i = lane; turn < TURNS; ++turn, i += 32) {
      if (i >= HALF / 2) continue;
      float2 a = low[turn], b = high[turn];
      if (norm) {
        const float2 gain_a = unpack(norm[i]), gain_b = unpack(norm[HALF / 2 + i]);
        a = {a.x * scale * gain_a.x, a.y * scale * gain_a.y};
        b = {b.x * scale * gain_b.x, b.y * scale * gain_b.y};
      }
      const float2 c = is_value ? make_float2(1, 1) : make_float2(cosines[2 * i], cosines[2 * i + 1]);
      const float2 s = is_value ? make_float2(0, 0) : make_float2(sines[2 * i], sines[2 * i + 1]);
      const int token = stays ? 0 : position;
      target[in_row<HEAD_DIM>(token, 2 * i) / 2] = pack(a.x * c.x - b.x * s.x, a.y * c.y - b.y * s.y);
      target[in_row<HEAD_DIM>(token, HALF + 2 * i) / 2] = pack(b.x * c.x + a.x * s.x, b.y * c.y + a.y * s.y);
    }
  }
}

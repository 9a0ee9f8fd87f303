// One warp's share of paged attention: 16 queries against some pages, on the tensor cores, with a running softmax.
//
// The queries are (token, head) pairs of one KV head's group, token after token. So each key and value is read once
// for all the heads that use it, and a decode step, which has a single token, still fills part of a tile.

#include "common.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM;
constexpr int LINE = HEAD_DIM + 8;     // a row in shared memory; the padding spreads rows over the banks
[[maybe_unused]] constexpr int TILE = 2 * PAGE * LINE;  // one page of one head in shared memory: keys, then values

// A request as attention sees it.
struct Request {
  const int* pages;
  int first_token, queries, context;  // queries counts (token, head) pairs; context counts keys, this step's too

  __device__ int token(int query) const { return first_token + query / GROUP; }
  __device__ int last_key(int query) const { return min(context - queries / GROUP + query / GROUP, context - 1); }
};

// `rows` holds four numbers for each request: its first page's place, its first token, its tokens and its context.
__device__ inline Request read_request(const int4* rows, const int* pages, int row) {
  const int4 r = rows[row];
  return {pages + r.x, r.y, r.z * GROUP, r.w};
}

// Starts copying a page of one head. Tokens from `valid` on become zeros: unwritten memory may hold NaN.
template <int THREADS>
__device__ inline void start_copy(bf16* tile, const bf16* cache, long long page, int kv_head, int valid, int thread) {
  constexpr int UNITS = HEAD_DIM / 8;
  const bf16* source = cache + (page * KV_HEADS + kv_head) * (2 * PAGE * HEAD_DIM);
#pragma unroll
  for (int start = 0; start < 2 * PAGE * UNITS; start += THREADS) {
    const int unit = start + thread, row = unit / UNITS;
    if (2 * PAGE * UNITS % THREADS == 0 || row < 2 * PAGE) {
      const unsigned target = (unsigned)__cvta_generic_to_shared(tile + row * LINE + unit % UNITS * 8);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source + unit * 8),
                   "r"(row % PAGE < valid ? 16 : 0)
                   : "memory");
    }
  }
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <bool TRANSPOSED>
__device__ inline void load_fragments(unsigned (&b)[4], const bf16* row) {
  const unsigned address = (unsigned)__cvta_generic_to_shared(row);
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
  }
}

// A lane holds two of the 16 queries, numbered lane / 4 and lane / 4 + 8: these are `half` 0 and 1 below.
struct Attention {
  unsigned q[HEAD_DIM / 16][4];
  float out[HEAD_DIM / 8][4] = {};
  float peak[2] = {-1e30f, -1e30f};  // finite, so that a query whose keys are all masked gives 0 and not NaN
  float total[2] = {};
  int last_key[2];

  __device__ Attention(const bf16* qkv, const Request& request, int kv_head, int first_query) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + lane / 4 + 8 * half;
      const bf16* row = qkv + (long long)request.token(query) * QKV_WIDTH + (kv_head * GROUP + query % GROUP) * HEAD_DIM;
      last_key[half] = request.last_key(query);
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) {
        q[i / 2][half + i % 2 * 2] = query < request.queries ? ((const unsigned*)row)[i * 4 + lane % 4] : 0;
      }
    }
  }

  // Takes in PAGES tiles, whose first key is `first_key`. Scores are in units of log 2.
  template <int PAGES>
  __device__ void attend(const bf16* tiles, int first_key) {
    const int lane = threadIdx.x % 32;
    float scores[2 * PAGES][4] = {};
    unsigned b[4];
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; ++i) {
#pragma unroll
      for (int page = 0; page < PAGES; ++page) {
        load_fragments<false>(b, tiles + page * TILE + (lane % 8 + lane / 16 * 8) * LINE + i * 16 + lane / 8 % 2 * 8);
        mma(scores[2 * page], q[i], b[0], b[1]);
        mma(scores[2 * page + 1], q[i], b[2], b[3]);
      }
    }

    const float scale = 1.4426950409f / sqrtf((float)HEAD_DIM);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int room = last_key[half] - first_key - lane % 4 * 2;
      float highest = peak[half];
#pragma unroll
      for (int i = 0; i < 4 * PAGES; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = i / 2 * 8 + i % 2 <= room ? score * scale : minus_infinity();
        highest = fmaxf(highest, score);
      }
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
      const float fade = power_of_two(peak[half] - highest);
      peak[half] = highest;
      total[half] *= fade;
#pragma unroll
      for (int i = 0; i < 4 * PAGES; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        total[half] += score = power_of_two(score - highest);
      }
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) out[i][2 * half] *= fade, out[i][2 * half + 1] *= fade;
    }

#pragma unroll
    for (int page = 0; page < PAGES; ++page) {
      const float(&low)[4] = scores[2 * page], (&high)[4] = scores[2 * page + 1];
      const unsigned weights[4] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]), pack(high[2], high[3])};
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 16; ++i) {
        load_fragments<true>(b, tiles + page * TILE + (PAGE + lane % 16) * LINE + i * 16 + lane / 16 * 8);
        mma(out[2 * i], weights, b[0], b[1]);
        mma(out[2 * i + 1], weights, b[2], b[3]);
      }
    }
  }

  // The softmax's denominator, which until now is spread over the four lanes of a query.
  __device__ float denominator(int half) const {
    const float pair = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    return pair + __shfl_xor_sync(~0u, pair, 2);
  }

  __device__ static float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

__device__ inline unsigned* output_row(bf16* out, const Request& request, int kv_head, int query) {
  return (unsigned*)(out + ((long long)request.token(query) * HEADS + kv_head * GROUP + query % GROUP) * HEAD_DIM);
}

// A query's partial result in memory: its weighted values, then its peak and denominator, four times over. That fills
// a 32-byte sector, which L2 would otherwise have to complete from memory before it could be read.
[[maybe_unused]] constexpr int PART = HEAD_DIM + 8;

// Its place in [tile of 16 queries][KV head][split of some request, `work` in all][query of the tile].
__device__ inline long long partial_row(int work, int kv_head, int query, int split) {
  return (((long long)query / 16 * KV_HEADS + kv_head) * work + split) * 16 + query % 16;
}

// Four features of a query's result over some of its keys.
struct Partial {
  float4 values = {};
  float peak = -1e30f, total = 0;

  __device__ void store(float* part, int feature) const {
    *(float4*)(part + feature) = values;
    if (feature < 8) *(float4*)(part + HEAD_DIM + feature) = {peak, total, peak, total};
  }

  __device__ void finish(bf16* out, const Request& request, int kv_head, int query, int feature) const {
    const uint2 packed = {pack(values.x / total, values.y / total), pack(values.z / total, values.w / total)};
    *(uint2*)(output_row(out, request, kv_head, query) + feature / 2) = packed;
  }
};

// Merges partial results that lie `stride` floats apart, with AHEAD loads in flight.
template <int AHEAD>
__device__ inline Partial merge(const float* parts, int count, int stride, int feature) {
  Partial merged;
  for (int first = 0; first < count; first += AHEAD) {
    float4 values[AHEAD];
    float2 softmax[AHEAD];
    float peak = merged.peak;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const float* part = parts + (first + i) * stride;
      values[i] = first + i < count ? *(const float4*)(part + feature) : float4{};
      softmax[i] = first + i < count ? *(const float2*)(part + HEAD_DIM) : float2{-1e30f, 0};
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) peak = fmaxf(peak, softmax[i].x);
    const float fade = Attention::power_of_two(merged.peak - peak);
    float4& sum = merged.values;
    sum = {sum.x * fade, sum.y * fade, sum.z * fade, sum.w * fade}, merged.total *= fade, merged.peak = peak;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const float weight = Attention::power_of_two(softmax[i].x - peak);
      const float4 v = values[i];
      sum = {sum.x + v.x * weight, sum.y + v.y * weight, sum.z + v.z * weight, sum.w + v.w * weight};
      merged.total += softmax[i].y * weight;
    }
  }
  return merged;
}

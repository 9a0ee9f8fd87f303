// One warp's share of paged attention: 16 queries against some pages, on the tensor cores, with a running softmax.
//
// The queries are (token, head) pairs of one KV head's group, token after token. So each key and value is read once
// for all the heads that use it, and a decode step, which has a single token, still fills part of a tile.

#include "common.cuh"

[[maybe_unused]] constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM;
[[maybe_unused]] constexpr float LOG2_E = 1.4426950409f;
[[maybe_unused]] constexpr int TILE = 2 * PAGE * HEAD_DIM;  // one page of one head: keys, then values

// One of a tile's queries. A negative token is padding.
struct Query {
  int token, head, last_key;
  unsigned skips;  // see branches.cuh

  __device__ const unsigned* in(const bf16* qkv) const { return (const unsigned*)(qkv + (long long)token * QKV_WIDTH + head * HEAD_DIM); }
  __device__ unsigned* out(bf16* attended) const { return (unsigned*)(attended + ((long long)token * HEADS + head) * HEAD_DIM); }
};

__device__ inline const bf16* page_of(const bf16* cache, long long page, int kv_head) {
  return cache + (page * KV_HEADS + kv_head) * TILE;
}

// Starts copying a page of one head. Tokens from `valid` on become zeros: unwritten memory may hold NaN.
template <int THREADS>
__device__ inline void start_copy(bf16* tile, const bf16* source, int valid, int thread, bool once) {
  constexpr int UNITS = HEAD_DIM / 8;
  const unsigned long long policy = cache_policy(once);
#pragma unroll
  for (int start = 0; start < 2 * PAGE * UNITS; start += THREADS) {
    const int unit = start + thread, row = unit / UNITS;
    if (2 * PAGE * UNITS % THREADS == 0 || row < 2 * PAGE) {
      const unsigned target = shared_address(tile + unit * 8);
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
                   "l"(source + unit * 8), "r"(row % PAGE < valid ? 16 : 0), "l"(policy)
                   : "memory");
    }
  }
}

// A lane holds two of the 16 queries, numbered lane / 4 and lane / 4 + 8: these are `half` 0 and 1 below.
struct Attention {
  unsigned q[HEAD_DIM / 16][4];
  float out[HEAD_DIM / 8][4], peak[2], total[2];
  int last_key[2], first_masked;  // all of the warp's queries see the keys in front of that one
  unsigned skips[2];

  __device__ Attention(const bf16* qkv, const Query (&queries)[2]) {
    restart();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      last_key[half] = queries[half].last_key, skips[half] = queries[half].skips;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) {
        q[i / 2][half + i % 2 * 2] = queries[half].token >= 0 ? queries[half].in(qkv)[i * 4 + threadIdx.x % 4] : 0;
      }
    }
    auto masked = [](const Query& query) { return query.token < 0 ? 1 << 30 : query.last_key - 31 + __clz(query.skips); };
    first_masked = __reduce_min_sync(~0u, min(masked(queries[0]), masked(queries[1])));
  }

  __device__ void restart() {
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 2; ++i) out[i / 4][i % 4] = 0;
    peak[0] = peak[1] = -1e30f, total[0] = total[1] = 0;  // finite, so that masked keys give 0 and not NaN
  }

  // A sink is one more score for each head, which weighs no value. Without any, these leave the start as it is.
  __device__ static float2 sinks_of(const float* sinks, const Query (&queries)[2]) {
    return sinks ? float2{sinks[queries[0].head] * LOG2_E, sinks[queries[1].head] * LOG2_E} : float2{-1e30f, -1e30f};
  }

  __device__ void sink(float2 scores) {
    peak[0] = scores.x, peak[1] = scores.y;
    total[0] = total[1] = scores.x > -1e30f && threadIdx.x % 4 == 0;
  }

  // Takes in PAGES tiles, whose first key is `first_key`. Scores are in units of log 2. REACH, unless 0, is a window.
  template <int PAGES, int REACH = 0>
  __device__ void attend(const bf16* tiles, int first_key) {
    const int lane = threadIdx.x % 32;
    float scores[2 * PAGES][4] = {};
    unsigned b[4];
    // A lane's address for each 16 features follows from its first, so the others take no registers. Those are needed
    // to load fragments ahead. `tiles` is aligned to SPAN, the bytes within which `in_row` permutes.
    constexpr int SPAN = HEAD_DIM % 64 == 0 ? 128 : HEAD_DIM % 32 == 0 ? 64 : 32;
    auto first_place = [&](int row, int half) {
      return shared_address(tiles) + 2 * (row * HEAD_DIM + in_row<HEAD_DIM>(lane, half * 8));
    };
    auto place = [](unsigned first, int page, int sixteen) {
      return (first ^ 32 * sixteen % SPAN) + 32 * sixteen / SPAN * SPAN + 2 * page * TILE;
    };
    const unsigned keys = first_place(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const unsigned values = first_place(PAGE + lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; ++i) {
#pragma unroll
      for (int page = 0; page < PAGES; ++page) {
        load_fragments<false>(b, place(keys, page, i));
        mma(scores[2 * page], q[i], b[0], b[1]);
        mma(scores[2 * page + 1], q[i], b[2], b[3]);
      }
    }
    auto each_score = [&](auto visit) {  // with its query's half, and its key, counted from the lane's first
#pragma unroll
      for (int i = 0; i < 8 * PAGES; ++i) visit(scores[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
    };
    if (REACH || first_key + PAGES * PAGE > first_masked) {
      each_score([&](float& score, int half, int key) {
        const int back = last_key[half] - first_key - lane % 4 * 2 - key;
        if (back < 0 || (REACH && back >= REACH) || (back < 32 && skips[half] >> back & 1)) score = minus_infinity();
      });
    }

    const float scale = LOG2_E / sqrtf((float)HEAD_DIM);
    float highest[2] = {peak[0], peak[1]}, fade[2];
    each_score([&](float& score, int half, int) { highest[half] = fmaxf(highest[half], score = __fmul_rn(score, scale)); });
#pragma unroll
    for (int i = 0; i < 4; ++i) highest[i % 2] = fmaxf(highest[i % 2], __shfl_xor_sync(~0u, highest[i % 2], 1 + i / 2));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] *= fade[half] = power_of_two(peak[half] - highest[half]);
      peak[half] = highest[half];
    }
    each_score([&](float& score, int half, int) { total[half] += score = power_of_two(score - highest[half]); });
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 2; ++i) out[i / 4][i % 4] *= fade[i / 2 % 2];

#pragma unroll
    for (int page = 0; page < PAGES; ++page) {
      const float(&low)[4] = scores[2 * page], (&high)[4] = scores[2 * page + 1];
      const unsigned weights[4] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]), pack(high[2], high[3])};
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 16; ++i) {
        load_fragments<true>(b, place(values, page, i));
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

  // For a warp that has seen all its queries' keys.
  __device__ void finish(const Query (&queries)[2], bf16* attended) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = 1.f / denominator(half);
      if (queries[half].token < 0) continue;
      unsigned* result = queries[half].out(attended) + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) result[i * 4] = pack(out[i][2 * half] * scale, out[i][2 * half + 1] * scale);
    }
  }

  __device__ static float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// A query's partial result in memory: its weighted values, then its peak and denominator, four times over. That fills
// a 32-byte sector, which L2 would otherwise have to complete from memory before it could be read.
[[maybe_unused]] constexpr int PART = HEAD_DIM + 8;

// A token whose keys decode_attention may cut into splits. Their partial results lie in [slot][head][PART].
// In a pass with drafts there is one for each place, and place_drafts says which token stands there, or -1.
struct __align__(16) Member {
  int token, first_slot, splits, place;
};

// Four features of a query's result over some of its keys.
struct Partial {
  float4 values = {};
  float peak = -1e30f, total = 0;

  __device__ static Partial load(const float* part, int feature) {
    const float2 softmax = *(const float2*)(part + HEAD_DIM);
    return {*(const float4*)(part + feature), softmax.x, softmax.y};
  }

  __device__ void store(float* part, int feature) const {
    *(float4*)(part + feature) = values;
    if (feature < 8) *(float4*)(part + HEAD_DIM + feature) = {peak, total, peak, total};
  }

  // Every rounding is spelled out, so that all kernels get the same bits. An empty result changes none.
  __device__ void take(const Partial& other) {
    const float highest = fmaxf(peak, other.peak);
    const float mine = Attention::power_of_two(peak - highest), theirs = Attention::power_of_two(other.peak - highest);
    auto mix = [&](float a, float b) { return fmaf(b, theirs, __fmul_rn(a, mine)); };
    const float4 v = other.values;
    values = {mix(values.x, v.x), mix(values.y, v.y), mix(values.z, v.z), mix(values.w, v.w)};
    total = mix(total, other.total), peak = highest;
  }

  __device__ void finish(unsigned* out, int feature) const {
    *(uint2*)(out + feature / 2) = pack({values.x / total, values.y / total, values.z / total, values.w / total});
  }
};

// Merges, in their order, partial results that lie `stride` floats apart, with AHEAD loads in flight.
template <int AHEAD>
__device__ inline Partial merge(const float* parts, int count, int stride, int feature) {
  Partial merged;
  for (int first = 0; first < count; first += AHEAD) {
    Partial loaded[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (first + i < count) loaded[i] = Partial::load(parts + (first + i) * stride, feature);
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) merged.take(loaded[i]);
  }
  return merged;
}

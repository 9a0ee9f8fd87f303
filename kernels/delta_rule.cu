// A Gated DeltaNet layer between its two products: the convolution, the recurrence, and the gated norm of the result.
//
// A block takes one value head of one row, and holds its matrix in registers. It first replays the ring's updates (see
// states.cuh), while the product in front still runs. So decoding writes a matrix only once in 16 tokens. Prompts, drafts
// and replays all take one token at a time in the same way, so a result has the same bits however the text was cut.
//
// A warp has 16 of the matrix's columns, and needs no other warp to go from token to token. Smaller heads are padded.
// blockIdx.x picks the head and blockIdx.y the row.

#include "states.cuh"

constexpr int SIZE = 128, THREADS = 256, CHUNK = THREADS / 32, KEPT = KERNEL - 1;
constexpr int PAIRS = 3 * SIZE / 2;  // of the head's inputs to the convolution: query, key and value
constexpr int CONVOLVED = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM;

// A token multiplies the matrix by `decay`, and adds the outer product of `key` and `change`, times the scale.
struct __align__(16) Update {
  float key[SIZE], change[SIZE], decay, strength, unused[2];
};

// Each head has its own copy of the inputs that it shares with others, so no block reads what another writes.
struct State {
  float4 matrix[16][THREADS];
  unsigned inputs[KEPT][PAIRS];
};

struct Ring {
  Update updates[RECENT];
  unsigned inputs[RECENT][PAIRS];
};

static_assert(sizeof(State) * VALUE_HEADS == STATE_BYTES && sizeof(Ring) * VALUE_HEADS == RING_BYTES);

struct Weights {
  const float *taps, *rate, *offset, *norm;
};

// A token's row of `convolved` and of `gates` has WIDTH values. That of `strengths` has STRENGTHS_WIDTH, and begins with
// each head's strength and then each head's decay.
struct Inputs {
  const bf16 *convolved, *gates, *strengths;
};

// A lane's 16 rows of four columns.
struct Matrix {
  float4 rows[16] = {};
  float scale = 1;  // of all values: the decay gathers here, which halves the work of most tokens

  __device__ static int column() { return threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4; }

  template <typename Visit>
  __device__ void each_row(const float* factors, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 v = ((const float4*)factors)[i * 8 + threadIdx.x % 32 / 4];
      visit(rows[4 * i], v.x), visit(rows[4 * i + 1], v.y), visit(rows[4 * i + 2], v.z), visit(rows[4 * i + 3], v.w);
    }
  }

  __device__ static float over_rows(float part) {
#pragma unroll
    for (int gap = 4; gap < 32; gap *= 2) part += __shfl_xor_sync(~0u, part, gap);
    return part;
  }

  __device__ float4 times(const float* vector) {
    float4 s = {};
    each_row(vector, [&](float4 r, float x) { s = {fmaf(r.x, x, s.x), fmaf(r.y, x, s.y), fmaf(r.z, x, s.z), fmaf(r.w, x, s.w)}; });
    return {over_rows(s.x), over_rows(s.y), over_rows(s.z), over_rows(s.w)};
  }

  __device__ void rescale() {
#pragma unroll
    for (float4& r : rows) r = {__fmul_rn(r.x, scale), __fmul_rn(r.y, scale), __fmul_rn(r.z, scale), __fmul_rn(r.w, scale)};
    scale = 1;
  }

  __device__ void fade(float decay) {
    if ((scale *= decay) < 0x1p-60f) rescale();
  }

  __device__ void add(const float* key, float4 c) {
    each_row(key, [&](float4& r, float k) { r = {fmaf(k, c.x, r.x), fmaf(k, c.y, r.y), fmaf(k, c.z, r.z), fmaf(k, c.w, r.w)}; });
  }

  // After the token at `position`. A stored state has no scale, so every page must end without one.
  __device__ void end_token(int position, const Span& span, State& state) {
    if ((position + 1) % PAGE) return;
    rescale();
    if (position + 1 != span.to_at) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) __stcs(&state.matrix[i][threadIdx.x], rows[i]);
  }
};

__device__ inline float squared(float4 v) { return fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, __fmul_rn(v.w, v.w)))); }

// `ahead` is the number of blocks that run at once.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    delta_rule(Inputs in, Weights weights, States all, State* states, Ring* rings, bf16* out, float eps, int ahead) {
  __shared__ Update updates[RECENT];
  __shared__ __align__(16) float queries[CHUNK][SIZE], results[CHUNK][SIZE], gains[SIZE];
  let_next_start();
  const Span span = all.of(blockIdx.y);
  if (span.start == span.end) return await_inputs();
  const int head = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = Matrix::column();
  const State& from = states[span.from * VALUE_HEADS + head];
  State& to = states[span.to * VALUE_HEADS + head];
  Ring& ring = rings[span.slot * VALUE_HEADS + head];
  constexpr unsigned PIECES = sizeof(Update) / 16;

  // With a `cache_policy` here, NVRTC 13.0 can emit an illegal instruction.
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < (span.start - span.from_at) * PIECES; i += THREADS) {
    const float4* source = (const float4*)ring.updates + (in_ring(span.from_at) * PIECES + i) % (RECENT * PIECES);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address((float4*)updates + i)), "l"(source) : "memory");
  }
  Matrix matrix;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (span.from >= 0) matrix.rows[i] = __ldcs(&from.matrix[i][threadIdx.x]);
  }

  // Blocks run in waves that first all load and then all compute, so each also has a later block's state brought to L2.
  const unsigned later = blockIdx.y * VALUE_HEADS + head + ahead;
  if (threadIdx.x == THREADS - 1 && later < gridDim.y * VALUE_HEADS) {
    const Span other = all.of(later / VALUE_HEADS);
    if (other.from >= 0) {
      const Ring& its = rings[other.slot * VALUE_HEADS + later % VALUE_HEADS];
      prefetch(&states[other.from * VALUE_HEADS + later % VALUE_HEADS], sizeof(State));
      prefetch(&its.updates[in_ring(other.from_at)], min(other.start - other.from_at + 1, PAGE) * sizeof(Update));
      prefetch(its.inputs[max(in_ring(other.start) - KEPT, 0)], KEPT * sizeof(its.inputs[0]));
    }
  }

  // In the convolution a thread has two neighbouring channels.
  const int part = threadIdx.x / (SIZE / 2), feature = 2 * threadIdx.x % SIZE;
  const bool convolves = threadIdx.x < PAIRS && feature < (part < 2 ? KEY_DIM : VALUE_DIM);
  const int channel = feature + (part < 2 ? (part * KEY_HEADS + head / (VALUE_HEADS / KEY_HEADS)) * KEY_DIM
                                          : 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM);
  auto token_at = [&](int position) -> long long { return span.first_token + position - span.start; };
  auto new_inputs = [&](int position) { return (const unsigned*)(in.convolved + token_at(position) * WIDTH + channel); };
  unsigned last[KERNEL] = {};
  float2 taps[KERNEL] = {};
#pragma unroll
  for (int i = 0; i < KERNEL; ++i) {
    const int position = span.start - KEPT + i;
    if (convolves) taps[i] = *(const float2*)(weights.taps + i * CONVOLVED + channel);
    if (!convolves || i == KEPT || position < 0) continue;
    last[i] = position < span.from_at ? from.inputs[position - span.from_at + KEPT][threadIdx.x] : ring.inputs[in_ring(position)][threadIdx.x];
  }
  const float rate = weights.rate[head], offset = weights.offset[head];
  if (threadIdx.x < VALUE_DIM) gains[threadIdx.x] = weights.norm[threadIdx.x];

  await_copies();
  __syncthreads();
  const Update* replayed = updates;
  for (int position = span.from_at; position < span.start; ++position, ++replayed) {
    matrix.fade(replayed->decay);
    matrix.add(replayed->key, *(const float4*)(replayed->change + column));
    matrix.end_token(position, span, to);
  }
  await_inputs();
  if (convolves && span.to_at > span.from_at) {
    for (int i = 0, position = span.to_at - KEPT; i < KEPT; ++i, ++position) {
      to.inputs[i][threadIdx.x] = position < span.start ? ring.inputs[in_ring(position)][threadIdx.x] : *new_inputs(position);
    }
  }

  for (int first = span.start; first < span.end; first += CHUNK) {
    const int count = min(CHUNK, span.end - first);
    const bool finishes = warp < count && 4 * lane < VALUE_DIM;  // at the end a warp has a token, and a lane four features
    const long long own = token_at(first + warp);
    const uint2 gate = finishes ? *(const uint2*)(in.gates + own * WIDTH + head * VALUE_DIM + 4 * lane) : uint2{};
    const int spare = threadIdx.x - PAIRS;  // these threads work out a token's strength and decay
    const bool weighs = spare >= 0 && spare < count;
    const bf16* both = in.strengths + token_at(first + spare) * STRENGTHS_WIDTH + head;
    const float strength = weighs ? widen(both[0]) : 0, fading = weighs ? widen(both[VALUE_HEADS]) + offset : 0;
    unsigned inputs[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) inputs[t] = convolves && t < count ? new_inputs(first)[t * (WIDTH / 2)] : 0;
    __syncthreads();  // the earlier tokens' updates have been read

    if (threadIdx.x < PAIRS) {
#pragma unroll
      for (int t = 0; t < CHUNK; ++t) {
        if (t >= count) break;
        last[KEPT] = inputs[t];
        if (first + t >= span.to_at) ring.inputs[in_ring(first + t)][threadIdx.x] = inputs[t];
        float2 sum = {};
#pragma unroll
        for (int i = 0; i < KERNEL; ++i) {
          sum = {fmaf(unpack(last[i]).x, taps[i].x, sum.x), fmaf(unpack(last[i]).y, taps[i].y, sum.y)};
          if (i < KEPT) last[i] = last[i + 1];
        }
        *(float2*)((part == 0 ? queries[t] : part == 1 ? updates[t].key : updates[t].change) + feature) = {silu(sum.x), silu(sum.y)};
      }
    } else if (weighs) {
      updates[spare].strength = sigmoid(strength);
      updates[spare].decay = expf(-rate * (fmaxf(fading, 0.f) + log1pf(expf(-fabsf(fading)))));
    }
    __syncthreads();

    for (int t = 0; t < count; ++t) {
      // The key stays as it is, and its length goes into the factors.
      Update& update = updates[t];
      const float unit = rsqrtf(warp_sum(squared(((const float4*)update.key)[lane])) + 1e-6f);
      matrix.fade(update.decay);
      const float4 known = matrix.times(update.key), value = *(const float4*)(update.change + column);
      const float scale = matrix.scale, fade = -scale * unit, weight = __fdividef(update.strength * unit, scale);
      auto changed = [&](float value, float known) { return __fmul_rn(fmaf(known, fade, value), weight); };
      const float4 change = {changed(value.x, known.x), changed(value.y, known.y), changed(value.z, known.z), changed(value.w, known.w)};
      matrix.add(update.key, change);
      const float4 read = matrix.times(queries[t]), result = {read.x * scale, read.y * scale, read.z * scale, read.w * scale};
      __syncwarp();
      if (lane < 4) *(float4*)(update.change + column) = change, *(float4*)(results[t] + column) = result;
      matrix.end_token(first + t, span, to);
    }
    __syncthreads();

    if (warp >= count) continue;
    const float unit = rsqrtf((warp_sum(squared(((const float4*)queries[warp])[lane])) + 1e-6f) * KEY_DIM);
    const float4 v = ((const float4*)results[warp])[lane];
    const float scale = unit * rsqrtf(fmaf(warp_sum(squared(v)), unit * unit / VALUE_DIM, eps));
    if (finishes) {
      const float4 gain = ((const float4*)gains)[lane], z = unpack(gate);
      *(uint2*)(out + (own * VALUE_HEADS + head) * VALUE_DIM + 4 * lane) = pack({
          v.x * scale * gain.x * silu(z.x), v.y * scale * gain.y * silu(z.y),
          v.z * scale * gain.z * silu(z.z), v.w * scale * gain.w * silu(z.w)});
    }
    for (int i = lane; i < PIECES && first + warp >= span.to_at; i += 32) {
      ((float4*)&ring.updates[in_ring(first + warp)])[i] = ((const float4*)&updates[warp])[i];
    }
  }
}

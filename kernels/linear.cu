// A linear layer as a stream of weights, with the norm before it and whatever follows it fused in.
//
// With few tokens a step is a chain of short kernels, and the memory idles at each link. So a block takes under half of
// a multiprocessor's shared memory, starts while the kernel in front still runs, and fills its stages with weights
// before it waits for its inputs. The weights are the tensor cores' long side, and the tokens the short one.
//
// A block makes ROWS outputs of TOKENS tokens. On Hopper, blocks form clusters in two ways. A small matrix has too few
// tiles to fill the card, so SPLITS blocks divide the inputs, and then read each other's sums. And with many tokens,
// reading those again for each tile would cost as much as the weights, so SHARING blocks read them once between them.
// The order of every sum depends on SPLITS alone, so with that fixed a token's result has the same bits in any batch.
//
// blockIdx.x picks the split, blockIdx.y the outputs and blockIdx.z the tokens. With EXPERTS, `weight` holds each
// expert's matrix in turn, as does `bias`, and blockIdx.z picks a tile of `routing`. For SWIGLU a matrix has its gates' rows, then its
// ups'. `squares`, unless null, ends the norm of `x` (see gained.cuh). `inputs` is a multiple of 8. `early` lets the
// next kernel start at once, and not only when the last weights have been asked for. `once` is for `cache_policy`.

#include "cluster.cuh"
#include "linear_outputs.cuh"
#include "routing.cuh"
#include "stages.cuh"

constexpr int MULTIPLIERS = 2 * ROWS;  // threads; one more warp fills the stages
constexpr int HALF = ROWS / 2, MOST_STAGES = 16;
constexpr int HALF_BYTES = PACKING ? HALF / 16 * SLICES * UNIT_BYTES : HALF * ROW_BYTES;
constexpr int TOKEN_BYTES = TOKENS * ROW_BYTES;  // of a slice
constexpr int TOKENS_AT = (2 * HALF_BYTES + 1023) / 1024 * 1024, STAGE_BYTES = TOKENS_AT + SLICES * TOKEN_BYTES;
constexpr int SUM_LINE = ROWS + 4;  // the padding spreads tokens over the banks
// Products left running. Wide stages are too few to hold one back, and unpacked weights would need more registers.
constexpr int LAG = HOPPER && TOKENS < 128 && !PACKING;
constexpr int TURNS_AT_ONCE = TOKENS > 32 ? 2 : 1;
static_assert(SHARING <= 2 && (HOPPER || SPLITS * SHARING == 1));
constexpr bool GATED = OUTPUT == SWIGLU, BOXED_TOKENS = HOPPER && !EXPERTS;

__device__ inline void multipliers_meet() { asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory"); }

template <int USED>
__device__ inline void multiply_stage(float (&sums)[TOKENS / 8][4], const char* stage) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    if (slice) await_products<TOKENS <= 48>(sums);  // where registers allow, it unpacks while the last slice is multiplied
    multiply<USED>(sums, stage + slice * UNIT_BYTES, shared_address(stage) + TOKENS_AT + slice * TOKEN_BYTES);
  }
}

extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 32, ROWS > 128 ? 1 : TOKENS > (PACKING ? 16 : 32) ? 2 : 3)
    linear(const __grid_constant__ TensorMap weight_map, const __grid_constant__ TensorMap x_map, const bf16* weight,
           const bf16* x, const float* squares, const bf16* bias, Output::Arguments arguments, Routing routing,
           int tokens, int inputs, int outputs, int stages, float eps, int early, int once) {
  extern __shared__ char memory[];
  __shared__ Barrier filled[MOST_STAGES], emptied[MOST_STAGES];
  __shared__ float scales[TOKENS];
  __shared__ int pairs[EXPERTS ? TOKENS : 1], sources[EXPERTS ? TOKENS : 1];
  const int skipped = -shared_address(memory) % 1024, lane = threadIdx.x % 32;
  const unsigned ring = shared_address(memory) + skipped;
  const int split = SPLITS > 1 ? blockIdx.x : 0, share = blockIdx.y % SHARING, depth = (inputs - 1) / (SLICES * DEPTH) + 1;
  const int first_step = depth * split / SPLITS, steps = depth * (split + 1) / SPLITS - first_step;
  const int first_output = blockIdx.y * (GATED ? HALF : ROWS), matrix_rows = GATED ? 2 * outputs : outputs;
  int first_token = blockIdx.z * TOKENS, count = min(TOKENS, tokens - first_token), matrix = 0;
  if (early && !EXPERTS) let_next_start();

  if (threadIdx.x < stages) {
    filled[threadIdx.x].start(HOPPER + (BOXED_TOKENS ? 0 : 32));
    emptied[threadIdx.x].start(HOPPER ? MULTIPLIERS / 32 * SHARING : MULTIPLIERS);
    if (HOPPER) fence_for_engines();
  }
  if (EXPERTS) {
    // The experts' second layer starts only after the first has waited for the routing, so it may read that at once.
    if (GATED) await_inputs();
    const int2 tile = __ldcg(routing.tiles + blockIdx.z);
    if (blockIdx.z >= __ldcg(routing.counts + routing.experts)) return;
    count = min(TOKENS, __ldcg(routing.counts + tile.x) - tile.y), matrix = tile.x * matrix_rows;
    if (threadIdx.x < count) {
      const int pair = pairs[threadIdx.x] = __ldcg(routing.pairs + tile.x * routing.capacity + tile.y + threadIdx.x);
      sources[threadIdx.x] = GATED ? pair / routing.slots : pair;
    }
    if (early) let_next_start();
  }
  SHARING > 1 ? cluster_meets() : __syncthreads();
  auto source = [&](int token) -> long long { return EXPERTS ? sources[token] : first_token + token; };
  auto target = [&](int token) -> long long { return EXPERTS ? pairs[token] : first_token + token; };

  if (threadIdx.x >= MULTIPLIERS) {
    if (BOXED_TOKENS && lane > 0) return;
    const int halves[] = {first_output, first_output + (GATED ? outputs : HALF)};
    const long long units = ((EXPERTS ? routing.experts : 1) * matrix_rows + 15) / 16;  // of each step, if packed
    auto fetch_weights = [&](int step, int stage) {
      const int column = (first_step + step) * DEPTH;
#if HOPPER
      if (lane == 0) filled[stage].arrive_expecting(2 * HALF_BYTES + BOXED_TOKENS * SLICES * TOKEN_BYTES);
#endif
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned tile = ring + stage * STAGE_BYTES + half * HALF_BYTES;
        const char* packed = (const char*)weight + ((first_step + step) * units + (matrix + halves[half]) / 16) * SLICES * UNIT_BYTES;
#if HOPPER
        if (lane == 0 && PACKING) filled[stage].copy(tile, packed, HALF_BYTES, once);
        if (lane == 0 && !PACKING) copy_box(tile, weight_map, matrix + halves[half], column, filled[stage], once);
#else
        if (PACKING) copy_units(tile, packed, HALF_BYTES);
        if (!PACKING) copy_rows<HALF>(tile, HALF, column, inputs, [&](int i) {
          return weight + (long long)(matrix + min(halves[half] + copied_row(i), matrix_rows - 1)) * inputs;
        });
#endif
      }
    };
    [[maybe_unused]] unsigned starts[TOKENS / 4];  // of the lane's tokens, in pieces of 16 bytes
#pragma unroll
    for (int i = 0; i < TOKENS / 4 * !BOXED_TOKENS; ++i) starts[i] = source(min(copied_row(i), count - 1)) * (inputs / 8);
    auto fetch_tokens = [&](int step, int stage) {
      for (int slice = 0; slice < SLICES; ++slice) {
        const unsigned tile = ring + stage * STAGE_BYTES + TOKENS_AT + slice * TOKEN_BYTES;
        const int column = ((first_step + step) * SLICES + slice) * DEPTH;
#if HOPPER && !EXPERTS
        const int first = TOKENS / SHARING * share, sharers = (1 | 1 << SPLITS) << split;
        if (SHARING == 1) copy_box(tile, x_map, first_token, column, filled[stage], false);
        if (SHARING > 1) broadcast_box(tile + first * ROW_BYTES, x_map, first_token + first, column, filled[stage], sharers);
#else
        copy_rows<TOKENS>(tile, count, column, inputs, [&](int i) { return x + 8ull * starts[i]; });
#endif
      }
      if (!BOXED_TOKENS) filled[stage].arrive_after_my_copies();
    };
    const int first_lap = min(stages, steps);
    for (int step = 0; step < first_lap; ++step) fetch_weights(step, step);
#if HOPPER
    if (BOXED_TOKENS && lane == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&x_map));
#endif
    await_inputs();
    for (int step = 0; step < first_lap; ++step) fetch_tokens(step, step);
    for (int step = first_lap, stage = 0, lap = 0; step < steps; ++step) {
      emptied[stage].wait(lap);
      fetch_weights(step, stage);
      fetch_tokens(step, stage);
      if (++stage == stages) stage = 0, ++lap;
    }
    let_next_start();
    return await_copies();
  }

  // At the end the splits share out the tokens, and each turn takes eight of a split's own.
  const int column = threadIdx.x % (ROWS / 4) * (GATED ? 2 : 4), feature = first_output + column;
  const int first_own = threadIdx.x / (ROWS / 4) * SPLITS + split;
  const Output output(arguments, feature, outputs, first_token, count);
  float offsets[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (bias && feature < outputs) offsets[i] = widen(bias[matrix + (GATED ? feature + i % 2 + i / 2 * outputs : min(feature + i, outputs - 1))]);
  }
  auto is_live = [&](int token) { return token < count && feature < outputs; };
  await_inputs();
  float4 fetched = output.fetch(is_live(first_own), first_token + first_own);
  for (int first = split; squares && first < count; first += MULTIPLIERS / 4 * SPLITS) {
    const int token = first + threadIdx.x / 4 * SPLITS;
    const float scale = norm_scale(squares, token < count, source(min(token, count - 1)), inputs, eps);
    if (token < count && lane % 4 == 0) scales[token] = scale;
  }

  float sums[TOKENS / 8][4] = {};
  for (int step = 0, stage = 0, lap = 0; step < steps; ++step) {
    filled[stage].wait(lap);
    if (WGMMA && EXPERTS) fence_for_engines();
    __syncwarp();
    const char* filled_stage = memory + skipped + stage * STAGE_BYTES;
    !WGMMA && EXPERTS && count <= 8 ? multiply_stage<8>(sums, filled_stage) : multiply_stage<TOKENS>(sums, filled_stage);
    await_products<LAG>(sums);
    if (PACKING) __syncwarp();
    if (step >= LAG && step - LAG + stages < steps) {
      Barrier& done = emptied[stage < LAG ? stages - 1 : stage - LAG];
#if HOPPER
      if (SHARING > 1 && lane < SHARING) done.arrive_in(lane * SPLITS + split);
#endif
      if (SHARING == 1 && (lane == 0 || !HOPPER)) done.arrive();  // without wgmma, each lane has read for itself
    }
    if (++stage == stages) stage = 0, ++lap;
  }
  await_products<0>(sums);

  multipliers_meet();
  float* results = (float*)(memory + skipped);  // [TOKENS][SUM_LINE]
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) {
    const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = threadIdx.x / 32 * 16 + lane / 4 + i / 2 % 2 * 8;
    results[token * SUM_LINE + row] = sums[i / 4][i % 4];
  }
  SPLITS * SHARING > 1 ? cluster_meets() : multipliers_meet();

#pragma unroll TURNS_AT_ONCE
  for (int first = split, token = first_own; first < count; first += 8 * SPLITS, token += 8 * SPLITS) {
    const int safe = min(token, count - 1);
    const float4 old = fetched;
    fetched = output.fetch(is_live(token + 8 * SPLITS), first_token + token + 8 * SPLITS);
    auto read = [&](const float* line) {
      if (!GATED) return *(const float4*)line;
      const float2 gate = *(const float2*)line, up = *(const float2*)(line + HALF);
      return float4{gate.x, gate.y, up.x, up.y};
    };
    const float* line = results + safe * SUM_LINE + column;
    float4 v = {};
    if (SPLITS == 1) {
      v = read(line);
    } else if (token < count) {
      float4 parts[SPLITS];
#pragma unroll
      for (int i = 0; i < SPLITS; ++i) parts[i] = read(in_block(line, share * SPLITS + i));
#pragma unroll
      for (const float4& part : parts) v = {v.x + part.x, v.y + part.y, v.z + part.z, v.w + part.w};
    }
    const float scale = SHRUNK * (squares && token < count ? scales[token] : 1.f);
    v = {fmaf(v.x, scale, offsets[0]), fmaf(v.y, scale, offsets[1]), fmaf(v.z, scale, offsets[2]), fmaf(v.w, scale, offsets[3])};
    output.store(is_live(token), target(safe), safe, v, old);
  }
#if HOPPER
  // A block's shared memory must outlast the others' reads.
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

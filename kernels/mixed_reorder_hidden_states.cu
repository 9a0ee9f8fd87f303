// Moves the rows of prefill requests in front of those of decode requests, or back.
//
// The work is a copy, so it is cut by bytes and not by request: each block takes one fixed stretch of the source.
// It starts its loads, and while they are in flight it scans the request lengths to learn where its rows go.
// That hides the cost of building the permutation, and needs neither a second launch nor scratch memory.

constexpr int THREADS = 256;
constexpr int PER_THREAD = 4;
constexpr int STRETCH = THREADS * PER_THREAD;

// The sum of `mine` over all earlier threads of the block.
__device__ inline int2 sum_before(int2 mine) {
  __shared__ int2 warp_sums[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = mine;
  for (int gap = 1; gap < 32; gap *= 2) {
    const int x = __shfl_up_sync(~0u, sum.x, gap), y = __shfl_up_sync(~0u, sum.y, gap);
    if (lane >= gap) sum.x += x, sum.y += y;
  }
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  for (int w = 0; w < warp; ++w) sum.x += warp_sums[w].x, sum.y += warp_sums[w].y;
  return make_int2(sum.x - mine.x, sum.y - mine.y);
}

template <typename Unit>
__device__ inline void reorder(const Unit* __restrict__ source, Unit* __restrict__ result,
                               const int* __restrict__ seq_lens_encoder, const int* __restrict__ seq_lens_this_time,
                               int batch, int prefill_rows, int reverse, long long units, unsigned row_units) {
  __shared__ int target[STRETCH];
  const long long start = (long long)blockIdx.x * STRETCH;
  const int count = (int)min((long long)STRETCH, units - start);

  Unit held[PER_THREAD];
#pragma unroll
  for (int k = 0; k < PER_THREAD; ++k) {
    const int i = k * THREADS + threadIdx.x;
    if (i < count) held[k] = source[start + i];
  }

  const int first_row = (int)(start / row_units);
  const unsigned first_column = (unsigned)(start - (long long)first_row * row_units);
  const int end_row = first_row + (first_column + count - 1) / row_units + 1;

  // A thread sums its share of the requests, four at a time so that their loads overlap.
  const int share = (batch + THREADS - 1) / THREADS;
  const int first = threadIdx.x * share, last = min(first + share, batch);
  int2 mine = make_int2(0, 0);  // prefill rows, decode rows
#pragma unroll 1
  for (int r = first; r < last; r += 4) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int at = min(r + k, last - 1), length = seq_lens_this_time[at] * (r + k < last);
      const bool prefill = seq_lens_encoder[at] > 0;
      mine.x += prefill * length, mine.y += !prefill * length;
    }
  }
  int2 rows = sum_before(mine);

  auto touches = [&](int from, int length) { return from < end_row && from + length > first_row; };
  if (reverse ? touches(rows.x, mine.x) || touches(prefill_rows + rows.y, mine.y)
              : touches(rows.x + rows.y, mine.x + mine.y)) {
#pragma unroll 1
    for (int r = first; r < last; ++r) {
      const int length = seq_lens_this_time[r];
      const bool prefill = seq_lens_encoder[r] > 0;
      const int mixed = rows.x + rows.y, grouped = prefill ? rows.x : prefill_rows + rows.y;
      const int from = reverse ? grouped : mixed, to = reverse ? mixed : grouped;
#pragma unroll 1
      for (int row = max(from, first_row); row < min(from + length, end_row); ++row) {
        target[row - first_row] = to + row - from;
      }
      rows.x += prefill * length, rows.y += !prefill * length;
    }
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < PER_THREAD; ++k) {
    const int i = k * THREADS + threadIdx.x;
    const unsigned row = (first_column + i) / row_units, column = first_column + i - row * row_units;
    if (i < count) result[(long long)target[row] * row_units + column] = held[k];
  }
}

// Values are only moved, so the widest unit that divides a row serves every dtype.
#define REORDER(bytes, Unit)                                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS) mixed_reorder_hidden_states_##bytes(                       \
      const Unit* source, Unit* result, const int* seq_lens_encoder, const int* seq_lens_this_time, int batch,     \
      int prefill_rows, int reverse, long long units, unsigned row_units) {                                        \
    reorder(source, result, seq_lens_encoder, seq_lens_this_time, batch, prefill_rows, reverse, units, row_units); \
  }

REORDER(16, uint4)
REORDER(4, unsigned)
REORDER(2, unsigned short)

// The keys and values of a layer in which a token attends to the last WINDOW tokens.
//
// A token's row has all its keys and then all its values, as in the QKV product. A state has the WINDOW rows in front of
// its position, each at its own position modulo WINDOW, so that a state which moves on in place changes by one page.

#include "attention.cuh"
#include "states.cuh"

constexpr int KV_WIDTH = 2 * KV_HEADS * HEAD_DIM;
static_assert(2 * WINDOW * KV_WIDTH == STATE_BYTES && 2 * RECENT * KV_WIDTH == RING_BYTES);

struct Window {
  const bf16* qkv;
  bf16 *states, *rings;

  __device__ bf16* in_state(long long state, int position) const { return states + (state * WINDOW + position % WINDOW) * KV_WIDTH; }
  __device__ bf16* in_slot(long long slot, int position) const { return rings + (slot * RECENT + in_ring(position)) * KV_WIDTH; }

  __device__ const bf16* row(const Span& span, int position) const {
    if (position < span.from_at) return in_state(span.from, position);
    if (position < span.start) return in_slot(span.slot, position);
    return qkv + (long long)(span.first_token + position - span.start) * QKV_WIDTH + HEADS * HEAD_DIM;
  }
};

// Where a row's state lies, in layers that keep one in place of pages. thinklab/engine/step.py describes `StateUse`.
//
// A state is as of a page's first token. What the tokens since then gave to the layer lies in a ring that belongs to the
// row's slot. Drafts go only to the ring, where the next pass overwrites those that were rejected.

#include "common.cuh"

[[maybe_unused]] constexpr int RECENT = 2 * PAGE;  // tokens in a ring

__device__ inline int in_ring(int position) { return position & (RECENT - 1); }

struct StateUse {
  int slot, source, source_at, target, target_at, spare;

  __device__ long long as_of(int position) const { return position == source_at ? source : position <= target_at ? target : spare; }
};

// A row's part in this pass. It reads the state `from`, or none if that is -1. If `to_at` is past `from_at`, it writes `to`.
struct Span {
  int first_token, start, end, from_at, to_at;
  long long slot, from, to;
};

struct States {
  const StateUse* uses;
  const int* states_at;  // `advance` moves these on in a burst
  const int4* rows;
  const int* undrafted_ends;

  __device__ Span of(int index) const {
    const StateUse use = uses[index];
    const int4 row = rows[index];
    const int from_at = states_at[index], to_at = undrafted_ends[index] / PAGE * PAGE;
    if (row.z == 0) return {0, 0, 0, 0, 0, 0, -1, -1};  // it has ended during this burst, or is padding
    return {row.y, row.w - row.z, row.w, from_at, to_at, use.slot, use.as_of(from_at), use.as_of(to_at)};
  }
};

// After a windowed layer's attention: moves each row's state on where a page has filled, and enters the later tokens in
// its ring. blockIdx.x picks the row. blockIdx.y picks a place in the ring, so only one thread reads and writes each piece.

#include "window.cuh"

extern "C" __global__ void keep_window(Window window, States all) {
  let_next_start();
  const Span span = all.of(blockIdx.x);
  await_inputs();
  auto copy_from = [&](int first, int end, auto target) {
    for (int position = first + in_ring(blockIdx.y - first); position < end; position += RECENT) {
      const uint4* source = (const uint4*)window.row(span, position);
      for (int i = threadIdx.x; i < KV_WIDTH / 8; i += blockDim.x) ((uint4*)target(position))[i] = source[i];
    }
  };
  const int oldest = max(span.to_at - WINDOW, span.to == span.from ? span.from_at : 0);
  copy_from(oldest, span.to_at, [&](int position) { return window.in_state(span.to, position); });
  copy_from(max(span.start, span.to_at), span.end, [&](int position) { return window.in_slot(span.slot, position); });
}

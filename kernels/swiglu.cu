// silu(gate) * up, where each row of the input holds the gate and then the up half. A thread takes 8 values.

#include "common.cuh"

__device__ inline unsigned gated(unsigned gate, unsigned up) {
  const float2 g = unpack(gate), u = unpack(up);
  return pack(silu(g.x) * u.x, silu(g.y) * u.y);
}

extern "C" __global__ void swiglu(const uint4* gate_up, uint4* out, int row_units) {
  let_next_start();
  await_inputs();
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= row_units) return;
  const uint4* row = gate_up + 2LL * blockIdx.x * row_units;
  const uint4 g = row[i], u = row[row_units + i];
  out[(long long)blockIdx.x * row_units + i] = {gated(g.x, u.x), gated(g.y, u.y), gated(g.z, u.z), gated(g.w, u.w)};
}

// Multiplies attention's output by the sigmoid of its gate, in place. A thread takes four values.

#include "common.cuh"

extern "C" __global__ void gate(uint2* values, const uint2* gates, int count) {
  let_next_start();
  await_inputs();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float4 v = unpack(values[i]), g = unpack(gates[i]);
  values[i] = pack({v.x * sigmoid(g.x), v.y * sigmoid(g.y), v.z * sigmoid(g.z), v.w * sigmoid(g.w)});
}

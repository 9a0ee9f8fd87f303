// The first half of an RMS norm (see gained.cuh), where no linear layer has done it. blockIdx.x picks the token, from
// `rows` unless that is null, and a thread takes four features.

#include "gained.cuh"

extern "C" __global__ void begin_norm(const float* x, const int* rows, const bf16* gain, Gained gained, int hidden) {
  let_next_start();
  const int feature = 4 * (blockIdx.y * blockDim.x + threadIdx.x), at = min(feature, hidden - 4);
  const long long row = rows ? rows[blockIdx.x] : blockIdx.x;
  const float4 gains = unpack(*(const uint2*)(gain + at));
  await_inputs();
  gained.store(feature < hidden, blockIdx.x, feature, hidden, *(const float4*)(x + row * hidden + at), gains);
}

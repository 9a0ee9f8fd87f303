// What the decoder's kernels share. The model's shape comes in as macros, such as HEAD_DIM.

#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

// Tokens in a page of the KV cache, whose layout is [page][KV head][K or V][token][feature].
[[maybe_unused]] constexpr int PAGE = 16;

// From Hopper on, a kernel may start while those before it still run, which hides the gap between launches and lets
// it fetch ahead. Until await_inputs() it may touch only what no kernel of this step writes: weights, the step's
// description, and pages filled by earlier steps. Some thread of every launch must call it, to keep the chain whole.
__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Asks for `bytes`, a multiple of 16, to be brought into L2.
__device__ inline void prefetch(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

__device__ inline float minus_infinity() { return __int_as_float(0xff800000); }

template <typename T>
__device__ inline T warp_sum(T value) {
  for (int gap = 16; gap > 0; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
  return value;
}

// Every thread of the block calls this, and gets the sum.
template <typename T>
__device__ inline T block_sum(T value) {
  __shared__ T parts[32];
  const int lane = threadIdx.x % 32;
  value = warp_sum(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? parts[lane] : T(0));
}

__device__ inline unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float2 unpack(unsigned pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

__device__ inline float silu(float x) { return x / (1.f + __expf(-x)); }

// c += a b on the tensor cores, for a of 16 x 16 and b of 16 x 8.
// Lane l holds rows l / 4 (c[0], c[1]) and l / 4 + 8 (c[2], c[3]) of c, at columns 2 (l % 4) and the next.
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

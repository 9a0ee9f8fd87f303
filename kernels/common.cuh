// What the decoder's kernels share. The model's shape comes in as macros, such as HEAD_DIM.

// CUDA's own header would take longer to compile than most of these kernels.
struct bf16 {
  unsigned short bits;
};

// Tokens in a page of the KV cache, whose layout is [page][KV head][K or V][token][feature].
[[maybe_unused]] constexpr int PAGE = 16;

// Where a feature stands in its token's row of a page. The row's pieces of 16 bytes are permuted by the token, so that
// a plain copy of the page in shared memory has eight tokens' same piece in different banks.
template <int FEATURES>
__device__ inline int in_row(int token, int feature) {
  constexpr int PERMUTED = FEATURES % 64 == 0 ? 8 : FEATURES % 32 == 0 ? 4 : 2;
  return feature ^ token % 8 * PERMUTED / 8 * 8;
}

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

// The sum over each LANES neighbouring lanes.
template <int LANES = 32, typename T>
__device__ inline T warp_sum(T value) {
  for (int gap = LANES / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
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

__device__ inline uint2 pack(float4 v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }

__device__ inline float4 unpack(uint2 four) {
  const float2 low = unpack(four.x), high = unpack(four.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float widen(bf16 x) { return __uint_as_float(x.bits << 16); }

__device__ inline bf16 narrow(float x) { return {(unsigned short)pack(x, 0)}; }

// Unsigned numbers in the order of the floats.
__device__ inline unsigned ordered(float x) {
  const unsigned bits = __float_as_uint(x + 0.f);  // the addition turns -0 into 0
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// A hint for L2 that data is read only once, so that it does not push out what is read again.
__device__ inline unsigned long long cache_policy(bool once) {
  unsigned long long first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of 8 x 8 from shared memory, as `mma` wants them. Each lane names one row.
template <bool TRANSPOSED>
__device__ inline void load_fragments(unsigned (&b)[4], unsigned row) {
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(row) : "memory");
  }
}

__device__ inline float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

// c += a b on the tensor cores, for a of 16 x 16 and b of 16 x 8.
// Lane l holds rows l / 4 (c[0], c[1]) and l / 4 + 8 (c[2], c[3]) of c, at columns 2 (l % 4) and the next.
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

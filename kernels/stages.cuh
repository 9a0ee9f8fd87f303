// A ring of stages in shared memory, which one warp fills and the others multiply.
//
// A stage holds 64 inputs of some weights' rows and then of some tokens. So a row has 128 bytes, and its eight pieces
// are permuted by the row's number, which is the layout that both the copy engine and the tensor cores of Hopper know.
// Packed weights lie there as units (see packed.cuh), and reach the tensor cores through registers.
// Built for sm_90a, this uses those two. Built for anything else, it does the same with cp.async and mma.
// BY_WARPS takes mma on Hopper too.

#include "barrier.cuh"
#include "packed.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER 1
#else
#define HOPPER 0
#endif

#define WGMMA (HOPPER && !BY_WARPS)

constexpr int DEPTH = 64, ROW_BYTES = 2 * DEPTH;

// The driver's description of a matrix for the copy engine, which gives zeros beyond its edges.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

__device__ inline unsigned piece_at(unsigned tile, int row, int piece) { return tile + row * ROW_BYTES + (piece ^ row % 8) * 16; }

// A warp starts copying `count` of at most MOST rows from `column` on. `source(i)` is the start of the lane's i-th row.
__device__ inline int copied_row(int i) { return threadIdx.x % 32 / 8 + 4 * i; }

template <int MOST, typename Source>
__device__ inline void copy_rows(unsigned tile, int count, int column, int inputs, Source source) {
  const int piece = threadIdx.x % 8, input = column + piece * 8;
#pragma unroll
  for (int i = 0; i < MOST / 4; ++i) {
    if (copied_row(i) >= count) continue;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(piece_at(tile, copied_row(i % 2), piece) + i / 2 * 8 * ROW_BYTES),
                 "l"(source(i) + min(input, inputs - 8)), "r"(input < inputs ? 16 : 0)
                 : "memory");
  }
}

// A warp starts copying `bytes`, a multiple of 16.
__device__ inline void copy_units(unsigned tile, const char* source, int bytes) {
  for (int i = threadIdx.x % 32 * 16; i < bytes; i += 32 * 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(tile + i), "l"(source + i) : "memory");
  }
}

#if HOPPER

// One thread starts copying as many rows as `map` says.
__device__ inline void copy_box(unsigned tile, const TensorMap& map, int row, int column, Barrier& barrier, bool once) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(tile), "l"(&map), "r"(column), "r"(row),
               "r"(shared_address(&barrier)), "l"(cache_policy(once))
               : "memory");
}

// The same, to the same place in each of the cluster's blocks that has a bit in `blocks`.
__device__ inline void broadcast_box(unsigned tile, const TensorMap& map, int row, int column, Barrier& barrier,
                                     unsigned short blocks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(tile), "l"(&map), "r"(column), "r"(row),
               "r"(shared_address(&barrier)), "h"(blocks)
               : "memory");
}

#endif

#if WGMMA

// The instruction names each of a thread's TOKENS / 2 sums.
#define NAMES_8 "%2,%3,%4,%5"
#define NAMES_16 NAMES_8 ",%6,%7,%8,%9"
#define NAMES_32 NAMES_16 ",%10,%11,%12,%13,%14,%15,%16,%17"
#define NAMES_48 NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25"
#define NAMES_64 NAMES_48 ",%26,%27,%28,%29,%30,%31,%32,%33"
#define NAMES_80 NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41"
#define NAMES_96 NAMES_80 ",%42,%43,%44,%45,%46,%47,%48,%49"
#define NAMES_112 NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57"
#define NAMES_128 NAMES_112 ",%58,%59,%60,%61,%62,%63,%64,%65"
#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 4)
#define SUMS_64(i) SUMS_48(i), SUMS_16(i + 6)
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 8)
#define SUMS_96(i) SUMS_80(i), SUMS_16(i + 10)
#define SUMS_112(i) SUMS_96(i), SUMS_16(i + 12)
#define SUMS_128(i) SUMS_112(i), SUMS_16(i + 14)
#if PACKING
#define FACTORS(i) "{a" #i "0, a" #i "1, a" #i "2, a" #i "3}, %1, 1, 1, 1, 0;"
#else
#define FACTORS(i) "%0, %1, 1, 1, 1, 0, 0; add.s64 %0, %0, 2;"
#endif
#define PRODUCT(N, i) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##N "}, " FACTORS(i) "add.s64 %1, %1, 2;"
#define PRODUCTS_OF(N) \
  asm volatile("wgmma.fence.sync.aligned;" PRODUCT(N, w) PRODUCT(N, x) PRODUCT(N, y) PRODUCT(N, z) \
               "wgmma.commit_group.sync.aligned;" \
               : "+l"(a), "+l"(b), SUMS_##N(0) :: "memory")
#define PRODUCTS(N) PRODUCTS_OF(N)

// Until all but the last LEFT calls of `multiply` have ended.
template <int LEFT>
__device__ inline void await_products(float (&sums)[TOKENS / 8][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
#pragma unroll
  for (int i = 0; i < TOKENS / 2 * !LEFT; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4]));  // keeps their reads below
}

// Each warp adds its 16 rows of a stage's product to `sums`, laid out as by `mma`, with a tile for each 8 tokens.
// It may leave out the tokens from USED on.
template <int USED>
__device__ inline void multiply(float (&sums)[TOKENS / 8][4], const char* weights, unsigned tokens) {
  // A tile's address, 1,024 bytes from each eight rows to the next, and the permutation of 128 bytes.
  auto describe = [](unsigned tile) { return (tile & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; };
  unsigned long long a = describe(shared_address(weights) + threadIdx.x / 128 * 64 * ROW_BYTES), b = describe(tokens);
#if PACKING
  // The registers get names, in a scope around the products, since an operand's number there depends on TOKENS.
  unsigned w[4][4];
  unpack_unit(w, weights + threadIdx.x / 32 * SLICES * UNIT_BYTES);
#define NAME(i, row) \
  asm volatile(".reg .b32 a" #i "<4>; mov.b32 a" #i "0, %0; mov.b32 a" #i "1, %1; mov.b32 a" #i "2, %2; mov.b32 a" #i "3, %3;" \
               ::"r"(row[0]), "r"(row[1]), "r"(row[2]), "r"(row[3]))
  asm volatile("{");
  NAME(w, w[0]); NAME(x, w[1]); NAME(y, w[2]); NAME(z, w[3]);
  PRODUCTS(TOKENS);
  asm volatile("}");
#else
  PRODUCTS(TOKENS);
#endif
}

#else

template <int LEFT>
__device__ inline void await_products(float (&)[TOKENS / 8][4]) {}

template <int USED>
__device__ inline void multiply(float (&sums)[TOKENS / 8][4], const char* weights, unsigned tokens) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
  unsigned a[4][4], b[4];
  if (PACKING) unpack_unit(a, weights + threadIdx.x / 32 * SLICES * UNIT_BYTES);
#pragma unroll
  for (int piece = 0; piece < 8; piece += 4) {
    unsigned(&low)[4] = a[piece / 2], (&high)[4] = a[piece / 2 + 1];
    if (!PACKING) load_fragments<false>(low, piece_at(shared_address(weights), row, piece + lane / 16));
    if (!PACKING) load_fragments<false>(high, piece_at(shared_address(weights), row, piece + 2 + lane / 16));
#pragma unroll
    for (int i = 0; i < USED / 8; ++i) {
      load_fragments<false>(b, piece_at(tokens, i * 8 + lane % 8, piece + lane / 8));
      mma(sums[i], low, b[0], b[1]);
      mma(sums[i], high, b[2], b[3]);
    }
  }
}

#endif

// A barrier in shared memory that can wait for copies as well as for threads.

#include "common.cuh"

struct Barrier {
  unsigned long long state;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_after_my_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Until it has been passed for the `lap`-th time, counting from 0.
  __device__ void wait(int lap) {
    for (unsigned done = 0; !done;) {
#if __CUDA_ARCH__ >= 900
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
      asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
                   : "=r"(done) : "r"(shared_address(this)), "r"(lap & 1) : "memory");
    }
  }

#if __CUDA_ARCH__ >= 900
  // On this barrier's twin in another block of the cluster.
  __device__ void arrive_in(int block) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 ::"r"(shared_address(this)), "r"(block) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Has the copy engine bring `bytes` to shared memory, and count them here. `once` is for `cache_policy`.
  __device__ void copy(unsigned target, const void* source, int bytes, bool once) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(target), "l"(source), "r"(bytes), "r"(shared_address(this)), "l"(cache_policy(once)) : "memory");
  }
#endif
};

// Orders this thread's accesses to shared memory with those of Hopper's copy engine and tensor cores.
__device__ inline void fence_for_engines() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

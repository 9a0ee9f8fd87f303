// From Hopper on, blocks may be launched in clusters, which run together and can read each other's shared memory.
// Before that, and in a plain launch, each block is a cluster of its own.

__device__ inline int cluster_blocks() {
  int count = 1;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
#endif
  return count;
}

// Until all threads of the cluster that have not ended are here.
__device__ inline void cluster_meets() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
__device__ inline const T* in_block(const T* own, int block) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
#endif
  return own;
}

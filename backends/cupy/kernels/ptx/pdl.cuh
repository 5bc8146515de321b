// Programmatic dependent launch (PDL), and the L2 prefetches that a kernel may issue before it waits.
//
// From sm_90 on, a kernel starts while the one before it still runs, and that one may be writing any operand, even a
// weight. So every block calls `pdl_wait` before its first load or store, and until then it may only prefetch.
#pragma once
#include "common/types.cuh"

// Waits for the previous kernel to finish, and then lets the next one launch.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A prefetch is safe before `pdl_wait`, as L2 stays coherent with the previous kernel's writes. Both arguments must be
// multiples of 16.
__device__ inline void prefetch_l2_bulk(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Prefetches the 128-byte cache line that holds an address. Unlike the bulk form, all lanes can issue it at once.
__device__ inline void prefetch_l2(const void* within) { asm volatile("prefetch.global.L2 [%0];" ::"l"(within)); }

// A SPECULATIVE load comes before `pdl_wait`, so its value may be stale and may only guide a prefetch. It bypasses L1,
// so that it leaves no stale line there.
template <bool SPECULATIVE, class T> __device__ T load_index(const T& index) {
  return SPECULATIVE ? __ldcg(&index) : index;
}

// cp.async: asynchronous copies from global to shared memory.
#pragma once
#include "common/shared_memory.cuh"

// Copies BYTES, 16 or 4. If not `valid`, it reads nothing and writes zeros. L2 also fetches the L2_PREFETCH_BYTES
// around the source, 128 or 256, for whoever reads them next.
// It takes no L2 eviction hint: with one, NVRTC 13.0 can emit an illegal instruction for sm_90.
template <int BYTES, int L2_PREFETCH_BYTES = 0> __device__ void cp_async(void* to, const void* from, bool valid) {
  // The ignore-src predicate is free, where a src-size operand costs several instructions.
#define CP_ASYNC(LEVEL, SUFFIX)                                                                                      \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async" LEVEL ".shared.global" SUFFIX " [%0], [%1], %3, p; }" \
               ::"r"(shared_address(to)), "l"(from), "r"(u32(valid)), "n"(BYTES), "n"(L2_PREFETCH_BYTES) : "memory")
  if constexpr (BYTES == 16 && L2_PREFETCH_BYTES > 0)
    CP_ASYNC(".cg", ".L2::%4B");
  else if constexpr (BYTES == 16)
    CP_ASYNC(".cg", "");
  else
    CP_ASYNC(".ca", "");
#undef CP_ASYNC
}

// Copies the first `bytes` of 16, and writes zeros for the rest.
__device__ inline void cp_async_prefix(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, except those of the last PENDING commit groups.
template <int PENDING> __device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

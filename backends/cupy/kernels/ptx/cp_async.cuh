// cp.async: asynchronous copies from global to shared memory.
#pragma once
#include "common/shared_memory.cuh"

// Copies BYTES, 16 or 4. If not `valid`, it reads nothing and writes zeros. L2 also fetches the L2_PREFETCH_BYTES
// around the source, 128 or 256, for whoever reads them next.
// It takes no L2 eviction hint: with one, NVRTC 13.0 can emit an illegal instruction for sm_90.
template <int BYTES, int L2_PREFETCH_BYTES = 0> __device__ void cp_async(void* to, const void* from, bool valid) {
  const u32 address = shared_address(to), read = valid ? BYTES : 0;
  if constexpr (BYTES == 16 && L2_PREFETCH_BYTES > 0)
    asm volatile("cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, %2;"
                 ::"r"(address), "l"(from), "r"(read), "n"(L2_PREFETCH_BYTES) : "memory");
  else if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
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

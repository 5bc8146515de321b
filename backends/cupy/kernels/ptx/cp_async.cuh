// Asynchronous copies, matrix loads, and the ordering between kernels.
#pragma once
#include "common/types.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The block's shared memory. The shuffle keeps its address in a register; otherwise the compiler works it out from a
// slow special register before every copy.
template <class Shared> __device__ Shared& shared_as() {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's count of shared memory is too low");
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(WHOLE_WARP, shared_address(shared_memory), 0)));
}

// Copies BYTES from global to shared memory; if not `live`, reads nothing and writes zeros. L2 fetches the
// FETCH_BYTES around it, 128 or 256, for whoever reads them next.
// It takes no L2 eviction hint: with one, NVRTC 13.0 can emit an illegal instruction for sm_90.
template <int BYTES, int FETCH_BYTES = 0> __device__ void copy_async(void* to, const void* from, bool live) {
  const u32 address = shared_address(to), read = live ? BYTES : 0;
  if constexpr (BYTES == 16 && FETCH_BYTES > 0)
    asm volatile("cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, %2;"
                 ::"r"(address), "l"(from), "r"(read), "n"(FETCH_BYTES) : "memory");
  else if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, except the last PENDING commits.
template <int PENDING> __device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 each point at one row of matrix i.
template <bool TRANSPOSED> __device__ void load_matrices(u32& m0, u32& m1, u32& m2, u32& m3, const void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3) : "r"(shared_address(row)) : "memory");
}

// From sm_90 on, a kernel starts while the one before it still runs, and that one may be writing any operand, even a
// weight. So every block calls this before its first load or store; until then it may only prefetch.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Into L2, which stays coherent with the previous kernel's writes. Both arguments are multiples of 16.
__device__ inline void prefetch(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Likewise, the 128 bytes around an address; every lane may ask at once.
__device__ inline void prefetch_line(const void* within) { asm volatile("prefetch.global.L2 [%0];" ::"l"(within)); }

// An EARLY read, before `wait_for_previous_kernel`, may be out of date, and may only guide a prefetch. It passes L1 by,
// so that it leaves nothing stale there.
template <bool EARLY, class T> __device__ T read_index(const T& index) { return EARLY ? __ldcg(&index) : index; }

// Adds 1 and returns the old count. The whole GPU sees it after earlier writes, and before later reads.
__device__ inline u64 count_in_order(u64* counter) {
  u64 old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(counter) : "memory");
  return old;
}

// A barrier for some of a block's warps.
template <int THREADS> __device__ void sync_threads(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

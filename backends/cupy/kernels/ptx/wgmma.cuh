// wgmma (sm_90): a warpgroup of four warps computes acc[64 x n] += a[64 x 32 bytes] * b[n x 32 bytes]^T asynchronously.
//
// Each warp gets 16 rows. For each 8 columns a lane holds four accumulators, laid out as in mma.cuh.
#pragma once
#include "common/shared_memory.cuh"
#include "ptx/mma.cuh"

// A matrix descriptor gives wgmma the rows of a `TmaTile` in shared memory, starting from a multiple of 8.
struct SmemDescriptor {
  u32 address;

  __device__ explicit SmemDescriptor(const void* row) : address(shared_address(row) % (1 << 18) / 16) {}

  // Bit 62 selects the 128-byte swizzle, and the field at bit 32 says that each 8 rows start 1024 bytes further on.
  __device__ u64 at_byte(int byte) const { return 1ull << 62 | u64(1024 / 16) << 32 | (address + byte / 16); }
};

// The compiler does not know that a wgmma uses its registers until the wait for it. This fence stops it from moving
// other uses of those registers into that time.
template <int COUNT> __device__ void fence_operand(float (&acc)[COUNT]) {
#pragma unroll
  for (float& each : acc) asm volatile("" : "+f"(each) :: "memory");
}
template <int COUNT> __device__ void fence_operand(int (&acc)[COUNT]) {
#pragma unroll
  for (int& each : acc) asm volatile("" : "+r"(each) :: "memory");
}
template <class T> __device__ void fence_operand(Fragment<T>& fragment) {
#pragma unroll
  for (Pack<T>& pack : fragment.at) asm volatile("" : "+r"(pack.bits) :: "memory");
}
template <class T, int COUNT> __device__ void fence_operand(Fragment<T> (&fragments)[COUNT]) {
#pragma unroll
  for (Fragment<T>& fragment : fragments) fence_operand(fragment);
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the warpgroup's wgmmas, except those of the last PENDING commit groups.
template <int PENDING> __device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Multiplies all 128 bytes of the rows, with both operands in shared memory. Unless `accumulate`, it overwrites `acc`.
// The instruction names every register, so wgmma.py generates the WGMMA macro for the kernel's n.
template <class Acc, class A> __device__ void wgmma(Acc& acc, A a, SmemDescriptor b, bool accumulate) {
#pragma unroll
  for (int byte = 0; byte < 128; byte += 32) WGMMA(acc, a.at_byte(byte), b.at_byte(byte), u32(accumulate || byte));
}

// Multiplies `a`, which is in registers, by one 32-byte quarter of b's rows.
template <class Acc, class A> __device__ void wgmma(Acc& acc, A a, SmemDescriptor b, int quarter, bool accumulate) {
  WGMMA(acc, a, b.at_byte(32 * quarter), u32(accumulate));
}

// setmaxnreg moves registers from the producer warpgroup to the CONSUMERS, which hold the accumulators. Each thread of
// the producer keeps KEPT, and the consumers share the rest. The launch bounds must name BLOCKS blocks for each SM.
template <int CONSUMERS, int KEPT = CONSUMERS == 2 ? 40 : 32> __device__ void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT));
}
template <int CONSUMERS, int KEPT = CONSUMERS == 2 ? 40 : 32, int BLOCKS = 1> __device__ void warpgroup_reg_alloc() {
  constexpr int AT_LAUNCH = 512 / BLOCKS / (CONSUMERS + 1) / 8 * 8;
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((AT_LAUNCH * (CONSUMERS + 1) - KEPT) / CONSUMERS / 8 * 8));
}

// sums[64 x n] += a[64 x 32 bytes] * b[n x 32 bytes]^T by a warpgroup, four warps, in the background.
//
// Each warp gets 16 rows. For each 8 columns a lane holds four sums, placed as in mma.cuh.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"

// The same in every lane, and known to the compiler to be.
__device__ inline u32 uniform_warp() { return __shfl_sync(WHOLE_WARP, warp(), 0); }

// Rows of a `BoxTile`, from a multiple of 8.
struct Operand {
  u32 address;

  __device__ explicit Operand(const void* row) : address(shared_address(row) % (1 << 18) / 16) {}

  // Rows are reordered within 128 bytes (bit 62), and each 8 of them start 1024 bytes on (from bit 32).
  __device__ u64 from_byte(int byte) const { return 1ull << 62 | u64(1024 / 16) << 32 | (address + byte / 16); }
};

// The compiler does not know that registers are in use between a wgmma and the wait for it. This stops it from moving
// their other uses into that time.
template <int COUNT> __device__ void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum) :: "memory");
}
template <int COUNT> __device__ void pin(int (&sums)[COUNT]) {
#pragma unroll
  for (int& sum : sums) asm volatile("" : "+r"(sum) :: "memory");
}
template <class T> __device__ void pin(Fragment<T>& fragment) {
#pragma unroll
  for (Pack<T>& pack : fragment.at) asm volatile("" : "+r"(pack.bits) :: "memory");
}
template <class T, int COUNT> __device__ void pin(Fragment<T> (&fragments)[COUNT]) {
#pragma unroll
  for (Fragment<T>& fragment : fragments) pin(fragment);
}

__device__ inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> __device__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Over all 128 bytes of the rows. WGMMA names every register, so wgmma.py writes it out for the kernel's n.
template <class Sums, class A> __device__ void wgmma(Sums& sums, A a, Operand b, bool keep_sums) {
#pragma unroll
  for (int byte = 0; byte < 128; byte += 32) WGMMA(sums, a.from_byte(byte), b.from_byte(byte), u32(keep_sums || byte));
}

// With `a` in registers, over one quarter of b's rows.
template <class Sums, class A> __device__ void wgmma(Sums& sums, A a, Operand b, int quarter, bool keep_sums) {
  WGMMA(sums, a, b.from_byte(32 * quarter), u32(keep_sums));
}

// Moves registers from the warpgroup that only copies to the two or three that hold sums.
template <int TAKERS> __device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TAKERS == 2 ? 40 : 32));
}
template <int TAKERS> __device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TAKERS == 2 ? 232 : 160));
}

// Synchronization among threads: an acquire-release atomic, named barriers and the election of one lane.
#pragma once
#include "common/types.cuh"

// Adds 1 and returns the old count. The whole GPU sees the increment after earlier writes, and before later reads.
__device__ inline u64 atomic_increment_acq_rel(u64* counter) {
  u64 old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(counter) : "memory");
  return old;
}

// A named barrier synchronizes some of a block's warps, THREADS threads in all.
template <int THREADS> __device__ void named_barrier_sync(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Returns true in one lane of the warp, always the same one. It needs sm_90.
__device__ inline bool elect_one_sync() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

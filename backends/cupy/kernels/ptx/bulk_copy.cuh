// cp.async.bulk (sm_90): TMA copies of contiguous bytes, which need no descriptor.
#pragma once
#include "ptx/mbarrier.cuh"

// Copies bytes that are read only once from global to shared memory, and counts them on `full`. L2 evicts them first,
// and so keeps the activations and the KV cache. Both addresses and the size must be multiples of 16.
__device__ inline void bulk_copy_streaming(void* to, const void* from, u32 bytes, Mbarrier& full) {
  constexpr u64 EVICT_FIRST = 0x12f0000000000000;  // This is what `createpolicy.fractional.L2::evict_first` returns.
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(full.address()), "l"(EVICT_FIRST) : "memory");
}

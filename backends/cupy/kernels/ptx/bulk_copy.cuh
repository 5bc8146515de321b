// cp.async.bulk (sm_90): TMA copies of contiguous bytes from global to shared memory, which need no descriptor. They
// count their bytes on `full`. Both addresses and the size must be multiples of 16.
#pragma once
#include "ptx/mbarrier.cuh"

// This cache hint is for bytes that are read only once. L2 evicts them first, and so keeps the activations and the KV
// cache. It is what `createpolicy.fractional.L2::evict_first` returns.
constexpr u64 L2_EVICT_FIRST = 0x12f0000000000000;

#define BULK_COPY(SUFFIX, LAST_OPERAND, ...)                                                                      \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" SUFFIX " [%0], [%1], %2, [%3]" \
               LAST_OPERAND ";" ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(full.address()), __VA_ARGS__ \
               : "memory")

// With BLOCKS > 1 the copy is multicast: the bytes arrive at the same place in each block, and count on its barrier.
template <int BLOCKS> __device__ void bulk_copy(void* to, const void* from, u32 bytes, Mbarrier& full) {
  constexpr u16 BLOCK_MASK = (1 << BLOCKS) - 1;
  if constexpr (BLOCKS == 1)
    BULK_COPY("", "", "h"(BLOCK_MASK));
  else
    BULK_COPY(".multicast::cluster", ", %4", "h"(BLOCK_MASK));
}

__device__ inline void bulk_copy_streaming(void* to, const void* from, u32 bytes, Mbarrier& full) {
  BULK_COPY(".L2::cache_hint", ", %4", "l"(L2_EVICT_FIRST));
}
#undef BULK_COPY

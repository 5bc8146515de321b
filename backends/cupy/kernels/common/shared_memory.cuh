// Dynamic shared memory, of which the launcher requests SHARED_BYTES.
#pragma once
#include "common/warp.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns `base + bytes` in shared memory, such that a constant `bytes` becomes the instruction's immediate offset. The
// compiler would otherwise add it to the loop-invariant part of `base`, and keep a register for each such sum.
__device__ inline u8* with_immediate(const void* base, u32 bytes) {
  u32 address = shared_address(base);
  asm("" : "+r"(address));
  return static_cast<u8*>(__cvta_shared_to_generic(address + bytes));
}

// Returns the block's shared memory as a Storage. The shuffle keeps its address in a register; otherwise the compiler
// recomputes it from a slow special register before every copy.
template <class Storage> __device__ Storage& shared_storage() {
  static_assert(sizeof(Storage) <= SHARED_BYTES, "the launcher's count of shared memory is too low");
  return *static_cast<Storage*>(__cvta_shared_to_generic(__shfl_sync(FULL_MASK, shared_address(shared_memory), 0)));
}

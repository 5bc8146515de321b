// Thread block clusters (sm_90): CLUSTER blocks that run at the same time and can address each other's shared memory.
#pragma once
#include "common/shared_memory.cuh"

__device__ inline u32 block_rank_in_cluster() { return blockIdx.x % CLUSTER; }

// Maps a pointer into this block's shared memory to the same place in block `rank` of the cluster.
__device__ inline u32 map_shared_rank(u32 rank, const void* pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

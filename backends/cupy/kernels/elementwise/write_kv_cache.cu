// The paged KV cache write. Each warp quantizes and stores one head of one token's key or value.
#include "elementwise/cache_write.cuh"
#include "ptx/pdl.cuh"

using Arguments = CacheWrite;

extern "C" __global__ void __launch_bounds__(32 * WARPS) write_kv_cache(const __grid_constant__ Arguments write) {
  const i64 task = i64(blockIdx.x) * WARPS + warp_id(), token = task / (2 * write.kv_heads);
  const u32 head = task / 2 % write.kv_heads;
  pdl_wait();
  if (token >= write.tokens) return;
  const i64 slot = write.slots.at(token);
  if (task % 2)
    write.store_value(write.value(token, head), slot, head);
  else
    write.store_key(Head::load(&write.keys.tokens.at(token, head, 0), write.keys.tokens.stride[2]), slot, head);
}

// Rotary position embedding (RoPE), fused with the optional QK norm before it and the KV cache write after it.
//
// Each warp takes one head of one token. It rotates a query or a key, and stores a key or a value in the cache.
#include "elementwise/rotary.cuh"
#include "ptx/griddepcontrol.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) rotate_and_cache(const __grid_constant__ Rotation args) {
  const CacheWrite& write = args.write;
  const i64 task = i64(blockIdx.x) * WARPS + warp_id(), tasks = args.heads + 2 * write.kv_heads, token = task / tasks;
  const int head = task % tasks, key_head = head - args.heads, value_head = key_head - write.kv_heads;
  launch_dependents();  // This kernel is shorter than the launch of attention, which follows it.
  wait_for_previous_kernel();
  if (token >= write.tokens) return;
  const i64 slot = write.slots.at(token);
  if (key_head < 0)
    args.store_query(args.query(token, head), token, head);
  else if (value_head < 0)
    write.store_key(args.key(token, key_head), slot, key_head);
  else
    write.store_value(write.value(token, value_head), slot, value_head);
}

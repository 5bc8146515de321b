// Copies one token's keys and values to its slot in each block.
#include "memory.cuh"

struct Transfer {
  View<const T, 3> tokens;
  View<T, 4> cache;
};

struct Arguments {
  Transfer keys, values;
  View<const Slot, 1> slots;
  i64 page_size, capacity, kv_heads, head_dim;
};

extern "C" __global__ void __launch_bounds__(THREADS) write_kv_cache(const Arguments args) {
  wait_for_previous_kernel();
  const i64 slot = args.slots.at(blockIdx.x);
  if (slot < 0 || slot >= args.capacity) return;
  const i64 page = slot / args.page_size, offset = slot % args.page_size;
  for (i64 i = threadIdx.x; i < args.kv_heads * args.head_dim; i += THREADS) {
    const i64 head = i / args.head_dim, d = i % args.head_dim;
    const T key = args.keys.tokens.at(blockIdx.x, head, d), value = args.values.tokens.at(blockIdx.x, head, d);
    args.keys.cache.at(page, offset, head, d) = key;
    args.values.cache.at(page, offset, head, d) = value;
  }
}

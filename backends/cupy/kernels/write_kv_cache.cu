// Copies one token's keys and values to its slot in each block.
#include "memory.cuh"

struct Transfer {
  View<const T, 3> tokens;
  View<T, 4> cache;

  __device__ T read(i64 head, i64 d) const {
    return tokens.data[blockIdx.x * tokens.stride[0] + head * tokens.stride[1] + d * tokens.stride[2]];
  }
  __device__ T& place(i64 page, i64 offset, i64 head, i64 d) const {
    return cache.data[page * cache.stride[0] + offset * cache.stride[1] + head * cache.stride[2] + d * cache.stride[3]];
  }
};

struct Arguments {
  Transfer keys, values;
  View<const Slot, 1> slots;
  i64 page_size, capacity, kv_heads, head_dim;
};

extern "C" __global__ void __launch_bounds__(THREADS) write_kv_cache(const Arguments args) {
  wait_for_previous_kernel();
  const i64 slot = args.slots.data[blockIdx.x * args.slots.stride[0]];
  if (slot < 0 || slot >= args.capacity) return;
  const i64 page = slot / args.page_size, offset = slot % args.page_size;
  for (i64 i = threadIdx.x; i < args.kv_heads * args.head_dim; i += THREADS) {
    const i64 head = i / args.head_dim, d = i % args.head_dim;
    const T key = args.keys.read(head, d), value = args.values.read(head, d);
    args.keys.place(page, offset, head, d) = key;
    args.values.place(page, offset, head, d) = value;
  }
}

// Rotary position embedding (RoPE), fused with the optional QK norm before it and the KV cache write after it.
//
// Each warp takes one head of one token. It rotates a query or a key, and stores a key or a value in the cache.
#include "elementwise/cache_write.cuh"
#include "ptx/griddepcontrol.cuh"

struct Arguments {
  View<const T, 3> query;
  View<const CosSin, 2> cos, sin;
  View<const QueryNorm, 1> query_norm;
  View<const KeyNorm, 1> key_norm;
  T* out;
  i64 heads;
  CacheWrite write;
  double eps;
};

// Returns the rotated head, rounded to T. Each column pairs with the one half a head away. That partner is loaded a
// second time, which is simpler than finding the lane that holds it.
template <class Norm>
__device__ Head rotate(const Arguments& args, View<const T, 3> heads, View<const Norm, 1> norm, i64 token, u32 head) {
  constexpr int HALF = HEAD_DIM / 2;
  const T* from = &heads.at(token, head, 0);
  Head x = Head::load(from, heads.stride[2]), partner = Head::load<HALF>(from, heads.stride[2]);
  const Head cos = Head::load(&args.cos.at(token, 0), args.cos.stride[1]);
  const Head sin = Head::load(&args.sin.at(token, 0), args.sin.stride[1]);
  if (norm.data) {
    const Head weight = Head::load(norm.data, norm.stride[0]);
    const Head partner_weight = Head::load<HALF>(norm.data, norm.stride[0]);
    float squares = 0;
    for (const float each : x.at) squares += each * each;
    const float inv_rms = rsqrtf(warp_reduce_sum(squares) / HEAD_DIM + float(args.eps));
#pragma unroll
    for (int i = 0; i < Head::PER_LANE; ++i) {
      x.at[i] *= inv_rms * weight.at[i];
      partner.at[i] *= inv_rms * partner_weight.at[i];
    }
  }
#pragma unroll
  for (int i = 0; i < Head::PER_LANE; ++i) {
    const float rotated = Head::column(i) < HALF ? -partner.at[i] : partner.at[i];
    x.at[i] = Head::column(i) < HEAD_DIM ? to_float(from_float<T>(x.at[i] * cos.at[i] + rotated * sin.at[i])) : 0;
  }
  return x;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) rotate_and_cache(const __grid_constant__ Arguments args) {
  const CacheWrite& write = args.write;
  const i64 task = i64(blockIdx.x) * WARPS + warp_id(), tasks = args.heads + 2 * write.kv_heads, token = task / tasks;
  const int head = task % tasks, key_head = head - args.heads, value_head = key_head - write.kv_heads;
  launch_dependents();  // This kernel is shorter than the launch of attention, which follows it.
  wait_for_previous_kernel();
  if (token >= write.tokens) return;
  const i64 slot = write.slots.at(token);
  if (key_head < 0)
    rotate(args, args.query, args.query_norm, token, head).store(args.out + (token * args.heads + head) * HEAD_DIM, 1);
  else if (value_head < 0)
    write.store_key(rotate(args, write.keys.tokens, args.key_norm, token, key_head), slot, key_head);
  else
    write.copy_value(token, slot, value_head);
}

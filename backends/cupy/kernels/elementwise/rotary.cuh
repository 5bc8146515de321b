// Rotary position embedding (RoPE) with the optional QK norm before it, with a warp for each head. `Rotation` mirrors
// the operands of infiniops/ops/rotate_and_cache.py.
#pragma once
#include "elementwise/cache_write.cuh"

struct Rotation {
  View<const T, 3> queries;
  View<const CosSin, 2> cos, sin;
  View<const QueryNorm, 1> query_norm;
  View<const KeyNorm, 1> key_norm;
  T* out;
  i64 heads;
  CacheWrite write;
  double eps;

  __device__ Head query(i64 token, u32 head) const { return rotate<QUERY_NORM>(queries, query_norm, token, head); }
  __device__ Head key(i64 token, u32 head) const { return rotate<KEY_NORM>(write.keys.tokens, key_norm, token, head); }

  __device__ void store_query(const Head& query, i64 token, u32 head) const {
    query.store(out + (token * heads + head) * HEAD_DIM, 1);
  }

 private:
  // Returns the rotated head, rounded to T. Each column pairs with the one half a head away. That partner is loaded a
  // second time, which is simpler than finding the lane that holds it.
  template <bool NORMED, class Norm>
  __device__ Head rotate(View<const T, 3> source, View<const Norm, 1> norm, i64 token, u32 head) const {
    constexpr int HALF = HEAD_DIM / 2;
    const T* from = &source.at(token, head, 0);
    Head x = Head::load(from, source.stride[2]), partner = Head::load<HALF>(from, source.stride[2]);
    const Head cosine = Head::load(&cos.at(token, 0), cos.stride[1]);
    const Head sine = Head::load(&sin.at(token, 0), sin.stride[1]);
    if constexpr (NORMED) {
      const Head weight = Head::load(norm.data, norm.stride[0]);
      const Head partner_weight = Head::load<HALF>(norm.data, norm.stride[0]);
      float squares = 0;
      for (const float each : x.at) squares += each * each;
      const float inv_rms = rsqrtf(warp_reduce_sum(squares) / HEAD_DIM + float(eps));
#pragma unroll
      for (int i = 0; i < Head::PER_LANE; ++i) {
        x.at[i] *= inv_rms * weight.at[i];
        partner.at[i] *= inv_rms * partner_weight.at[i];
      }
    }
#pragma unroll
    for (int i = 0; i < Head::PER_LANE; ++i) {
      const float rotated = Head::column(i) < HALF ? -partner.at[i] : partner.at[i];
      const float sum = x.at[i] * cosine.at[i] + rotated * sine.at[i];
      x.at[i] = Head::column(i) < HEAD_DIM ? to_float(from_float<T>(sum)) : 0;
    }
    return x;
  }
};

// Quantizing writes to a paged KV cache, with a warp for each head. `CacheWrite` mirrors the operands of
// infiniops/ops/write_kv_cache.py.
#pragma once
#include "common/amax.cuh"
#include "common/warp.cuh"
#include "ptx/convert.cuh"

// A Head is one head of one token, spread over a warp's registers in vectors of HEAD_VEC_SIZE adjacent columns. Past
// the last column it holds zeros.
struct Head {
  static constexpr int VEC = HEAD_VEC_SIZE, PER_LANE = ceil_div(HEAD_DIM, 32 * VEC) * VEC;
  float at[PER_LANE];

  __device__ static u32 column(int i) { return (i / VEC * 32 + lane_id()) * VEC + i % VEC; }

  // Column d receives the source's column (d + SHIFT) % HEAD_DIM.
  template <int SHIFT = 0, class In> __device__ static Head load(const In* from, i64 stride) {
    using Columns = Vector<In, VEC>;
    Head head;
#pragma unroll
    for (int i = 0; i < PER_LANE; i += VEC) {
      const Columns x = column(i) < HEAD_DIM ? Columns::load(from, stride, (column(i) + SHIFT) % HEAD_DIM) : Columns{};
#pragma unroll
      for (int j = 0; j < VEC; ++j) head.at[i + j] = to_float(x.at[j]);
    }
    return head;
  }

  template <class Out> __device__ void store(Out* to, i64 stride) const {
#pragma unroll
    for (int i = 0; i < PER_LANE; i += VEC) {
      Vector<Out, VEC> x;
#pragma unroll
      for (int j = 0; j < VEC; ++j) x.at[j] = from_float<Out>(at[i + j]);
      if (column(i) < HEAD_DIM) x.store(to + column(i) * (VEC > 1 ? 1 : stride));
    }
  }

  __device__ float amax() const {
    AbsBits largest = 0;
    for (const float x : at) largest = maximum(largest, abs_bits(x));
    return __uint_as_float(warp_reduce_max<32>(largest));
  }
};

// These are the source, the destination and the scales of either the keys or the values.
template <class Scale> struct CacheViews {
  View<const T, 3> tokens;
  View<Cached, 4> cache;
  View<Scale, 3> scales;
  i64 computes_scales;
};

// `factor` is the scale where there is no tensor of scales. The rest serve dynamic scales, one for each token and head.
struct QuantParams {
  double factor, max_code, min_scale, max_scale;

  __device__ float dynamic_scale(const Head& head) const {
    const float scale = sizeof(Cached) == 1 ? head.amax() / float(max_code) : 1;
    return scale != scale ? scale : clamp<float>(scale, min_scale, max_scale);
  }
};

struct CacheWrite {
  CacheViews<KeyScale> keys;
  CacheViews<ValueScale> values;
  View<const Slot, 1> slots;
  i64 tokens, kv_heads, page_size, capacity;
  QuantParams key_params, value_params;

  __device__ Head value(i64 token, u32 head) const {
    return Head::load(&values.tokens.at(token, head, 0), values.tokens.stride[2]);
  }

  __device__ void store_key(const Head& x, i64 slot, u32 head) const { store(keys, key_params, x, slot, head); }
  __device__ void store_value(const Head& x, i64 slot, u32 head) const { store(values, value_params, x, slot, head); }

 private:
  template <class Scale>
  __device__ void store(const CacheViews<Scale>& to, const QuantParams& params, Head x, i64 slot, u32 head) const {
    if (slot < 0 || slot >= capacity) return;
    const i64 page = slot / page_size, offset = slot % page_size;
    float divisor = params.factor;
    if (to.computes_scales) {
      const Scale scale = from_float<Scale>(params.dynamic_scale(x));
      if (lane_id() == 0) to.scales.at(page, offset, head) = scale;
      divisor = to_float(scale);
    } else if (to.scales.data) {
      divisor = to_float(to.scales.at(0, 0, head));
    }
    if (divisor != 1)  // A division is a subroutine, and most caches have no scale.
      for (float& each : x.at) each /= divisor;
    x.store(&to.cache.at(page, offset, head, 0), to.cache.stride[3]);
  }
};

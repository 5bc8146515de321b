// Storing heads in a KV cache, a warp for each: `WriteKVCache` of infiniops/ops/write_kv_cache.py.
#pragma once
#include "ptx/convert.cuh"
#include "common/amax.cuh"

// One head of one token, spread over a warp. Past the last column it holds zeros.
struct Head {
  static constexpr int HELD = ceil_div(HEAD_DIM, 32);
  float at[HELD];

  __device__ static int column(int i) { return 32 * i + lane(); }

  // With TURN, column d gets what lies at d + TURN, round the end.
  template <int TURN = 0, class In> __device__ static Head load(const In* from, i64 stride) {
    Head head;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      head.at[i] = column(i) < HEAD_DIM ? to_float(from[(column(i) + TURN) % HEAD_DIM * stride]) : 0;
    return head;
  }

  template <class Out> __device__ void store(Out* to, i64 stride, float divisor = 1) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      if (column(i) < HEAD_DIM) to[column(i) * stride] = from_float<Out>(at[i] / divisor);
  }

  __device__ float largest_magnitude() const {
    Magnitude largest = 0;
    for (const float x : at) largest = larger(largest, magnitude_of(x));
    return __uint_as_float(largest_of<32>(largest));
  }
};

template <class Scale> struct Transfer {
  View<const T, 3> tokens;
  View<Cached, 4> cache;
  View<Scale, 3> scales;
  i64 computes_scales;
};

struct Division {
  double factor, largest_code, smallest_scale, largest_scale;

  __device__ float fitting_scale(const Head& head) const {
    const float scale = sizeof(Cached) == 1 ? head.largest_magnitude() / float(largest_code) : 1;
    return scale != scale ? scale : clamp<float>(scale, smallest_scale, largest_scale);
  }
};

struct CacheWrite {
  Transfer<KeyScale> keys;
  Transfer<ValueScale> values;
  View<const Slot, 1> slots;
  i64 tokens, kv_heads, page_size, capacity;
  Division key_division, value_division;

  __device__ void store_key(const Head& key, i64 slot, u32 head) const { store(keys, key_division, key, slot, head); }

  __device__ void copy_value(i64 token, i64 slot, u32 head) const {
    store(values, value_division, Head::load(&values.tokens.at(token, head, 0), values.tokens.stride[2]), slot, head);
  }

 private:
  template <class Scale>
  __device__ void store(const Transfer<Scale>& to, const Division& division, const Head& x, i64 slot, u32 head) const {
    if (slot < 0 || slot >= capacity) return;
    const i64 page = slot / page_size, offset = slot % page_size;
    float divisor = division.factor;
    if (to.computes_scales) {
      const Scale scale = from_float<Scale>(division.fitting_scale(x));
      if (lane() == 0) to.scales.at(page, offset, head) = scale;
      divisor = to_float(scale);
    } else if (to.scales.data) {
      divisor = to_float(to.scales.at(0, 0, head));
    }
    x.store(&to.cache.at(page, offset, head, 0), to.cache.stride[3], divisor);
  }
};

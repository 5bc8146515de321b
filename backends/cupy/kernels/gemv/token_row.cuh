// The tokens of a GEMV (gemv.cuh) in the registers of its MMA warps, with the fused residual add and RMSNorm.
//
// TOKEN_THREADS threads hold each token, in vectors of 8 columns. Each step rounds as elementwise/add_rms_norm.cu does.
#pragma once
#include "common/amax.cuh"
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"

constexpr int MMA_THREADS = 32 * WARPS, TOKEN_WARPS = ceil_div(WARPS, TOKENS), TOKEN_THREADS = 32 * TOKEN_WARPS;
static_assert(sizeof(In) == 2);

struct TokenViews {
  View<const In, 2> input, addend;
  const NormWeight* norm_weight;
  In* total;
  i64 count;
};

__device__ inline void sync_mma_warps() { named_barrier_sync<MMA_THREADS>(1); }

// Combines one value from each of a token's warps, in a fixed order. Each reduction needs an object of its own.
template <class T> struct alignas(16) TokenReduction {
  T slots[WARPS];

  template <class Combine> __device__ T operator()(T of_warp, Combine combine) {
    if (lane_id() == 0) slots[warp_id()] = of_warp;
    sync_mma_warps();
    const T* own = slots + warp_id() / TOKEN_WARPS * TOKEN_WARPS;
    T result = own[0];
#pragma unroll
    for (int warp = 1; warp < TOKEN_WARPS; ++warp) result = combine(result, own[warp]);
    return result;
  }
};

// These are 8 adjacent columns, two to a word.
struct alignas(16) Columns {
  u32 words[4];

  __device__ float operator[](int i) const { return unpack<In>(words[i / 2], i % 2); }

  template <class ValueAt> __device__ static Columns rounded(ValueAt value) {
    Columns x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x.words[i] = pack<In>(value(2 * i), value(2 * i + 1)).bits;
    return x;
  }

  __device__ AbsBits amax() const {
    u32 lowest = words[0], highest = words[0];
#pragma unroll
    for (int i = 1; i < 4; ++i) update_min_max<In>(lowest, highest, words[i]);
    const auto of_pair = [](u32 two) { return maximum(abs_bits(unpack<In>(two, 0)), abs_bits(unpack<In>(two, 1))); };
    return maximum(of_pair(lowest), of_pair(highest));
  }
};

// This is one thread's part of a token. It has zeros past the end of the row, and for a token past the batch.
class TokenRow {
 public:
  static constexpr int VECTORS = ceil_div(K, 8 * TOKEN_THREADS);
  Columns at[VECTORS];

  __device__ static int token() { return threadIdx.x / TOKEN_THREADS; }
  __device__ static int column(int v) { return 8 * (v * TOKEN_THREADS + threadIdx.x % TOKEN_THREADS); }
  __device__ static bool inside(int v) { return v < K / (8 * TOKEN_THREADS) || column(v) < K; }

  __device__ TokenRow(const TokenViews& views, float eps, TokenReduction<float>& sum_squares) {
    Vector<NormWeight, 8> weights[VECTORS];
    Columns addends[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const bool valid = token() < views.count && inside(v);
      if (NORMALIZES) load_in_order(weights[v], views.norm_weight + column(v), valid);
      if (NORMALIZES) load_in_order(addends[v], &views.addend.at(token(), 0) + column(v), valid);
      load_in_order(at[v], &views.input.at(token(), 0) + column(v), valid);
    }
    if (!NORMALIZES) return;

    float squares = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      at[v] = Columns::rounded([&](int i) { return at[v][i] + addends[v][i]; });
      if (blockIdx.x == 0 && token() < views.count && inside(v))
        *reinterpret_cast<Columns*>(views.total + token() * K + column(v)) = at[v];
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += at[v][i] * at[v][i];
    }
    squares = sum_squares(warp_reduce_sum(squares), [](float a, float b) { return a + b; });
    const float inv_rms = rsqrtf(squares / K + eps);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (inside(v)) at[v] = Columns::rounded([&](int i) { return at[v][i] * inv_rms * to_float(weights[v].at[i]); });
  }

 private:
  // Volatile loads keep their order. Otherwise ptxas loads the norm's weights only after the tokens have arrived.
  template <class T> __device__ static void load_in_order(T& to, const void* from, bool valid) {
    to = {};
#pragma unroll
    for (int i = 0; i < sizeof(T) / 16; ++i)
      if (uint4& v = reinterpret_cast<uint4*>(&to)[i]; valid)
        asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "l"(static_cast<const uint4*>(from) + i) : "memory");
  }
};

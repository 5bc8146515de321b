// The tokens of a GEMV (gemv.cuh) as the columns of an mma: in shared memory, as B operands and as sums.
//
// T is either the tokens' own type, or int8 or fp8. To those each token is quantized as elementwise/quantize.cu does.
#pragma once
#include "gemv/gemv.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma.cuh"

constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
template <class T> constexpr int PADDING = 16 / sizeof(T);  // It puts successive rows in different banks.

// Loads a fragment from the rows that the lanes point at.
template <class T> __device__ Fragment<T> load_fragment(const T* row, int byte) {
  Fragment<T> f;
  ldmatrix_x4<false>(f.at[0].bits, f.at[1].bits, f.at[2].bits, f.at[3].bits, reinterpret_cast<const u8*>(row) + byte);
  return f;
}

template <class T> struct TokenCodes {
  alignas(16) T codes[TOKENS][K + PADDING<T>];
  TokenReduction<AbsBits> find_amax;
  float scales[TOKENS];

  __device__ float scale(int token) const { return sizeof(T) == 1 ? scales[token] : 1; }

  __device__ void store(const TokenRow& row, const ScaleRule& rule) {
    if constexpr (sizeof(T) == 1) {
      quantize(row, rule);
    } else {
#pragma unroll
      for (int v = 0; v < row.VECTORS; ++v)
        if (row.inside(v)) *reinterpret_cast<Columns*>(&codes[row.token()][row.column(v)]) = row.at[v];
    }
  }

  // A token that holds an infinity has an infinite scale, so its results are NaN whatever its codes.
  __device__ void quantize(const TokenRow& row, const ScaleRule& rule) {
    AbsBits amax = 0;
#pragma unroll
    for (const Columns& x : row.at) amax = maximum(amax, x.amax());
    const FastDivider divider{rule(find_amax(warp_reduce_max<32>(amax), maximum<AbsBits>))};
    if (threadIdx.x % TOKEN_THREADS == 0) scales[row.token()] = divider.scale;
#pragma unroll
    for (int v = 0; v < row.VECTORS; ++v) {
      float steps[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) steps[i] = divider.divide_finite(row.at[v][i]);
      if (row.inside(v))
        *reinterpret_cast<uint2*>(&codes[row.token()][row.column(v)]) = {pack_four<T>(steps), pack_four<T>(steps + 4)};
    }
  }
};

// These are a warp's B operands for a stage. A step is one mma, which takes 32 bytes of each token. With fewer than 8
// tokens, its other columns repeat them.
template <class T> struct TokenOperands {
  static constexpr int STEPS = WARP_K * sizeof(T) / 32;
  Fragment<T> b[STEPS / 2][TOKEN_TILES];

  __device__ void load(const TokenCodes<T>& tokens, u32 k) {
#pragma unroll
    for (int i = 0; i < STEPS / 2; ++i)
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
        b[i][j] = load_fragment(tokens.codes[(8 * j + lane_id() % 8) % TOKENS] + k, lane_id() / 8 * 16 + 64 * i);
  }

  template <class Sum> __device__ void multiply(Sum (&sums)[TOKEN_TILES][4], Fragment<T> a, int step) const {
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j)
      mma(sums[j], a, b[step / 2][j].at[step % 2 * 2], b[step / 2][j].at[step % 2 * 2 + 1]);
  }
};

template <class Sum> struct TokenSums {
  Sum sums[TOKEN_TILES][4];

  __device__ void store(float (&to)[TOKENS][16]) const {
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (const int token = 8 * j + 2 * lane_in_quad() + e % 2; token < TOKENS)
          to[token][quad_id() + e / 2 * 8] = sums[j][e];
  }
};

// The GEMV (gemv.cuh) for row-major weights of the type `Code`. They are either of the tokens' own type, or int8 or fp8
// with a scale for each output. The prologue then quantizes each token, as elementwise/quantize.cu does.
#include "gemv/gemv.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma.cuh"

constexpr bool QUANTIZES = sizeof(Code) == 1;
constexpr int PADDING = 16 / sizeof(Code);  // It puts successive rows in different banks.
constexpr int WARP_BYTES = WARP_K * sizeof(Code);

// Loads a fragment from the rows that the lanes point at.
__device__ inline Fragment<Code> load_fragment(const Code* row, int byte) {
  Fragment<Code> f;
  ldmatrix_x4<false>(f.at[0].bits, f.at[1].bits, f.at[2].bits, f.at[3].bits, reinterpret_cast<const u8*>(row) + byte);
  return f;
}

template <class T> struct TokenCodes {
  alignas(16) T codes[TOKENS][K + PADDING];
  TokenReduction<AbsBits> find_amax;
  float scales[TOKENS];

  __device__ float scale(int token) const { return QUANTIZES ? scales[token] : 1; }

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

struct RowMajorOperands {
  using Tokens = TokenCodes<Code>;

  struct alignas(128) Stage {
    Code rows[16][STAGE_K + PADDING];
  };

  View<const Code, 2> codes;
  View<const float, 1> scales;

  template <class Visit> __device__ void for_each_piece(Stage& stage, u32 tile, u32 k, Visit visit) const {
    const Code* from = &codes.at(16 * tile, 0) + k;
#pragma unroll
    for (int row = 0; row < 16; ++row, from += codes.stride[0])
      visit(stage.rows[row], from, stage_columns(k) * u32(sizeof(Code)));
  }

  __device__ void prefetch_output_scale(u32 output) const {
    if (QUANTIZES) prefetch_l2(&scales.at(output));
  }
  __device__ float output_scale(u32 output) const { return QUANTIZES ? scales.at(output) : 1; }

  // Each of these feeds two mmas. Their columns past the batch repeat the tokens.
  struct TokenFragments {
    Fragment<Code> b[WARP_BYTES / 64];

    __device__ void load(const Tokens& tokens, u32 k) {
#pragma unroll
      for (int i = 0; i < WARP_BYTES / 64; ++i)
        b[i] = load_fragment(tokens.codes[lane_id() % TOKENS] + k, lane_id() / 8 * 16 + 64 * i);
    }
  };

  struct Accumulators {
    MmaAccumulator sums[4];

    __device__ void multiply(const Stage& stage, const TokenFragments& tokens, u32, u32 offset) {
#pragma unroll
      for (int i = 0; i < WARP_BYTES / 32; ++i) {
        const Fragment<Code> a = load_fragment(stage.rows[lane_id() % 16] + offset, lane_id() / 16 * 16 + 32 * i);
        mma(sums, a, tokens.b[i / 2].at[i % 2 * 2], tokens.b[i / 2].at[i % 2 * 2 + 1]);
      }
    }

    __device__ void store(float (&to)[TOKENS][16]) const {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (const int token = 2 * lane_in_quad() + e % 2; token < TOKENS) to[token][quad_id() + e / 2 * 8] = sums[e];
    }
  };
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    row_major_gemv(const __grid_constant__ GemvArguments<RowMajorOperands> args) {
  Gemv<RowMajorOperands>(args).run();
}

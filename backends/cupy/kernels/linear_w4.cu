// The product of floating-point tokens and 4-bit weights.
//
// The tensor cores see code - zero, a small integer that every format holds exactly. A group's scale multiplies the
// float32 sums afterwards, so no weight is ever rounded.
#include "w4_layouts.cuh"

struct Arguments {
  View<const Out, 2> tokens;
  WeightViews weights;
  Result result;
};

// The columns that are sure to share a group: the largest power of two that divides both sizes.
constexpr int SPAN = smaller(GROUP_WIDTH & -GROUP_WIDTH, WARP_K);

struct FourBitOperands {
  using Sum = float;
  using TokenFeed = Feed<Out, TOKENS, STAGE_K, TOKEN_COPY_BYTES, THREADS>;
  struct Stage {
    Weights::Stage weights;
    TokenFeed::Target tokens;
  };

  TokenFeed tokens;
  Weights weights;

  __device__ void prefetch() const { weights.prefetch(); }

  __device__ void fill(Stage& stage, int k) const {
    weights.fill(stage.weights, k);
    tokens.fill(stage.tokens, k);
  }

  __device__ void multiply(WarpSums<float>& sums, const Stage& stage, int stage_start, int offset) const {
    WarpSums<float> unscaled = {};
    Fragment<Out> b[TOKEN_TILES];
    Codes codes[ROW_TILES];
    Group groups[ROW_TILES];
#pragma unroll
    for (int k = 0; k < WARP_K; k += 16) {
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
        if (k % 32 == 0) b[j] = stage.tokens.b_fragments(8 * j, offset + k);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i) {
        if (k % 64 == 0) codes[i] = weights.codes(stage.weights, Share::row_tile(i), offset + k);
        if (k % SPAN == 0) groups[i] = weights.group(stage.weights, Share::row_tile(i), stage_start, offset + k);
        Fragment<Out> a;
#pragma unroll
        for (int m = 0; m < 4; ++m) a.at[m] = subtract_zero<Out>(codes[i].at[k / 16 % 4][m], groups[i].zero[m % 2]);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
          mma(unscaled[i][j], a, b[j].at[k / 8 % 4], b[j].at[k / 8 % 4 + 1]);
          if ((k + 16) % SPAN == 0) move_scaled(sums[i][j], unscaled[i][j], groups[i]);
        }
      }
    }
  }

  __device__ static void move_scaled(float (&sums)[4], float (&unscaled)[4], const Group& group) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      sums[e] += unscaled[e] * group.scale[e / 2];
      unscaled[e] = 0;
    }
  }

  __device__ float token_scale(i64) const { return 1; }
  __device__ float output_scale(i64) const { return 1; }
};

extern "C" __global__ void __launch_bounds__(THREADS) linear_w4(const Arguments args) {
  const Share share(args.result);
  const FourBitOperands operands{{args.tokens, share.first_token, share.tokens, int(args.result.k)},
                                 {args.weights, share, int(args.result.k)}};
  product(operands, share, args.result);
}

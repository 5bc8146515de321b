// The product of two int8 or fp8 matrices, with a scale for each row and each column.
#include "product.cuh"

struct Arguments {
  View<const Code, 2> tokens, weights;
  View<const float, 1> token_scales, output_scales;
  Result result;
};

struct EightBitOperands {
  using Sum = Accumulator;
  using TokenFeed = Feed<Code, TOKENS, STAGE_K, TOKEN_COPY_BYTES, THREADS>;
  using WeightFeed = Feed<Code, OUTPUTS, STAGE_K, WEIGHT_COPY_BYTES, THREADS>;
  struct Stage {
    WeightFeed::Target weights;
    TokenFeed::Target tokens;
  };

  TokenFeed tokens;
  WeightFeed weights;
  View<const float, 1> token_scales, output_scales;

  __device__ void prefetch() const { weights.prefetch_first(); }

  __device__ void fill(Stage& stage, int k) const {
    weights.fill(stage.weights, k);
    tokens.fill(stage.tokens, k);
  }

  __device__ void multiply(WarpSums<Sum>& sums, const Stage& stage, int, int offset) const {
#pragma unroll
    for (int k = 0; k < WARP_K; k += 64) {
      Fragment<Code> b[TOKEN_TILES];
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j) b[j] = stage.tokens.b_fragments(8 * j, offset + k);
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i) {
          const Fragment<Code> a = stage.weights.a_fragment(16 * Share::row_tile(i), offset + k + 32 * half);
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; ++j) mma(sums[i][j], a, b[j].at[2 * half], b[j].at[2 * half + 1]);
        }
    }
  }

  __device__ float token_scale(i64 token) const { return token_scales.data[token * token_scales.stride[0]]; }
  __device__ float output_scale(i64 output) const { return output_scales.data[output * output_scales.stride[0]]; }
};

extern "C" __global__ void __launch_bounds__(THREADS) scaled_mm(const Arguments args) {
  const Share share(args.result);
  const EightBitOperands operands{{args.tokens, share.first_token, share.tokens, int(args.result.k)},
                                  {args.weights, share.first_output, share.outputs, int(args.result.k)},
                                  args.token_scales,
                                  args.output_scales};
  product(operands, share, args.result);
}

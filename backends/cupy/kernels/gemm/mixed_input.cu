// The multistage mixed-input GEMM: weights of any `Format` (formats/format.cuh), decoded in registers, times
// floating-point tokens. Int4Format also takes int8 tokens (W4A8).
//
// No weight is ever rounded. Where the tokens' type cannot hold code times scale, the tensor cores see only the codes,
// and a group's scale multiplies the accumulators afterwards.
#include "gemm/token_loaders.cuh"
#include "gemm/weight_loaders.cuh"

struct Arguments {
  TokenViews tokens;
  WeightViews<Format> weights;
  GemmParams params;
};

constexpr bool INTEGER = sizeof(In) == 1;

template <class Format> struct MixedInputOperands {
  using Acc = float;
  using Group = GroupScales<Format>;
  using Weights =
      Select<PREPACKED, FragmentWeights<Format, In, OUTPUTS, STAGE_K, THREADS, CLUSTER == 1 ? STAGE_K : WARP_K>,
             PlainWeights<Format, In, OUTPUTS, STAGE_K, THREADS, WEIGHT_COPY_BYTES>>;
  static constexpr int PROMOTION_K = Format::template PROMOTION_K<In>;
  struct Stage {
    typename Weights::Stage weights;
    TokenSource::Stage tokens;
  };

  TokenSource tokens;
  Weights weights;
  const float* token_scales;
  WeightViews<Format> views;

  __device__ void prefetch(int k) const { weights.prefetch(k), tokens.prefetch(k); }

  __device__ void load(Stage& stage, int k) const {
    weights.load(stage.weights, k);
    tokens.load(stage.tokens, k);
  }

  __device__ void multiply(WarpAcc<float>& acc, Stage& stage, int stage_start, int offset) const {
    const TokenLoader::SmemTile& tile = tokens.smem_tile(stage.tokens, stage_start, offset);
    WarpAcc<MmaAccumulator> partial = {};
    Fragment<In> b[TOKEN_TILES];
    Codes codes[ROW_TILES];
    Group groups[ROW_TILES];
#pragma unroll
    for (int k = 0; k < WARP_K; k += 16) {
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
        if (k % (INTEGER ? 64 : 32) == 0) b[j] = tile.b_fragments(8 * j, offset + k);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i) {
        if (k % 64 == 0) codes[i] = weights.codes(stage.weights, row_tile(i), offset + k);
        if (k % K_PER_SCALE == 0) groups[i] = weights.group(stage.weights, row_tile(i), stage_start, offset + k);
        const int step = k / 16 % 4;
        if constexpr (PROMOTION_K > 0) {
          const Fragment<In> a = Format::template decode<In>(codes[i], step, groups[i]);
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; ++j) {
            mma_step(partial[i][j], a, b[j], step);
            if ((k + 16) % PROMOTION_K == 0) promote(acc[i][j], partial[i][j], groups[i], step);
          }
        } else {
          const Fragment<In> a = Format::template dequantize<In>(codes[i], step, groups[i]);
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; ++j) mma_step(acc[i][j], a, b[j], step);
        }
      }
    }
  }

  template <class Sum, class T> __device__ static void mma_step(Sum (&acc)[4], Fragment<T> a, Fragment<T> b, int step) {
    if constexpr (sizeof(T) == 1)
      mma(acc, a.at[0], a.at[1], b.at[step]);
    else
      mma(acc, a, b.at[step % 2 * 2], b.at[step % 2 * 2 + 1]);
  }

  // Promotion: scales a group's partial sums, adds them to the float32 accumulators, and clears them.
  __device__ static void promote(float (&acc)[4], MmaAccumulator (&partial)[4], const Group& group, int step) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      acc[e] += partial[e] * Format::promotion_scale(group, step, e / 2);
      partial[e] = 0;
    }
  }

  __device__ float token_scale(i64 token) const { return INTEGER ? token_scales[token] : 1; }
  __device__ float output_scale(i64 output) const { return views.output_scale(output); }
};

// Under programmatic dependent launch, the next kernel's blocks arrive while these still run. At a lower occupancy they
// would be distributed unevenly over the SMs.
constexpr int MIN_BLOCKS_PER_SM = ROW_TILES == 1 && TOKENS <= 4 ? 1024 / THREADS : 0;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM) mixed_input(const Arguments args) {
  using Operands = MixedInputOperands<Format>;
  struct SharedStorage {
    GemmStorage<Operands> gemm;
    TokenSource::Resident resident;
  };
  const BlockTile tile(args.params);
  const TokenSource tokens(args.tokens, tile, shared_storage<SharedStorage>().resident);
  const Operands::Weights weights(args.weights, tile.first_output, tile.outputs, tile.last_k);
  const Operands operands{tokens, weights, args.tokens.scales, args.weights};
  gemm(operands, tile, args.params, [&](auto start) { tokens.prologue(), start(); });
}

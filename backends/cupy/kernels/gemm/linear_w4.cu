// The multistage mixed-input GEMM of 4-bit weights and floating-point (W4A16) or int8 (W4A8) tokens.
//
// The tensor cores see code - zero, a small integer that every format holds exactly. A group's scale multiplies the
// accumulators afterwards, so no weight is ever rounded.
#include "gemm/w4_layouts.cuh"
#include "gemm/w4_tokens.cuh"

struct Arguments {
  TokenViews tokens;
  WeightViews weights;
  GemmParams params;
};

constexpr bool INTEGER = sizeof(In) == 1;

struct FourBitOperands {
  using Acc = float;
  struct Stage {
    Weights::Stage weights;
    TokenSource::Stage tokens;
  };

  TokenSource tokens;
  Weights weights;
  const float* token_scales;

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
    GroupScales groups[ROW_TILES];
#pragma unroll
    for (int k = 0; k < WARP_K; k += 16) {
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
        if (k % (INTEGER ? 64 : 32) == 0) b[j] = tile.b_fragments(8 * j, offset + k);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i) {
        if (k % 64 == 0) codes[i] = weights.codes(stage.weights, row_tile(i), offset + k);
        if (k % K_PER_SCALE == 0) groups[i] = weights.group(stage.weights, row_tile(i), stage_start, offset + k);
        Fragment<In> a;
#pragma unroll
        for (int m = 0; m < 4; ++m) a.at[m] = subtract_zero<In>(codes[i].at[k / 16 % 4][m], groups[i].zero[m % 2]);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
          mma_step(partial[i][j], a, b[j], k / 16);
          if ((k + 16) % K_PER_SCALE == 0) promote(acc[i][j], partial[i][j], groups[i]);
        }
      }
    }
  }

  template <class T> __device__ static void mma_step(MmaAccumulator (&acc)[4], Fragment<T> a, Fragment<T> b, int i) {
    if constexpr (sizeof(T) == 1)
      mma(acc, a.at[0], a.at[1], b.at[i % 4]);
    else
      mma(acc, a, b.at[i % 2 * 2], b.at[i % 2 * 2 + 1]);
  }

  // Promotion: scales a group's partial sums, adds them to the float32 accumulators, and clears them.
  __device__ static void promote(float (&acc)[4], MmaAccumulator (&partial)[4], const GroupScales& group) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      acc[e] += partial[e] * group.scale[e / 2];
      partial[e] = 0;
    }
  }

  __device__ float token_scale(i64 token) const { return INTEGER ? token_scales[token] : 1; }
  __device__ float output_scale(i64) const { return 1; }
};

// Under programmatic dependent launch, the next kernel's blocks arrive while these still run. At a lower occupancy they
// would be distributed unevenly over the SMs.
constexpr int MIN_BLOCKS_PER_SM = ROW_TILES == 1 && TOKENS <= 4 ? 1024 / THREADS : 0;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM) linear_w4(const Arguments args) {
  struct SharedStorage {
    GemmStorage<FourBitOperands> gemm;
    TokenSource::Resident resident;
  };
  const BlockTile tile(args.params);
  const TokenSource tokens(args.tokens, tile, shared_storage<SharedStorage>().resident);
  const FourBitOperands operands{tokens, {args.weights, tile}, args.tokens.scales};
  gemm(operands, tile, args.params, [&](auto start) { tokens.prologue(), start(); });
}

// The multistage mixed-input GEMM: weights of any `Format` (formats/format.cuh), decoded in registers, times
// floating-point tokens. Int4Format also takes int8 tokens (W4A8).
#include "gemm/token_loaders.cuh"
#include "gemm/warp_mma_mixed_input.cuh"
#include "gemm/weight_loaders.cuh"

struct Arguments {
  TokenViews tokens;
  WeightViews<Format> weights;
  GemmParams params;
};

constexpr bool INTEGER = sizeof(In) == 1;

template <class Format> struct MixedInputOperands {
  using Acc = float;
  using Weights =
      Select<PREPACKED, FragmentWeights<Format, In, OUTPUTS, STAGE_K, THREADS, CLUSTER == 1 ? STAGE_K : WARP_K>,
             PlainWeights<Format, In, OUTPUTS, STAGE_K, THREADS, WEIGHT_COPY_BYTES>>;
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
    warp_mma_mixed_input<Format>(acc, weights, stage.weights, tile, stage_start, offset);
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

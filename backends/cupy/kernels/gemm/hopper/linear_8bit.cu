// An int8 or fp8 GEMM for a few tokens, with their quantization fused into the prologue of multistage.cuh.
//
// A block quantizes the tokens into shared memory while its first weights load. So that it need not do so for all of K,
// the blocks of a cluster split K, taking SPLIT_K_SIZE columns each, and exchange each token's amax through distributed
// shared memory.
#include "common/group_quantizer.cuh"
#include "gemm/multistage.cuh"
#include "gemm/warp_mma_8bit.cuh"

constexpr int TOKEN_THREADS = THREADS / TOKENS, TOKEN_WARPS = ceil_div(TOKEN_THREADS, 32);
using TokenQuantizer = GroupQuantizer<TOKEN_THREADS>;

struct Arguments {
  View<const In, 2> x;
  View<const Code, 2> weights;
  View<const float, 1> weight_scales;
  const float* given_scale;
  GemmParams params;
  ScaleRule rule;
};

struct QuantizedTokens {
  Tile<Code, TOKENS, SPLIT_K_SIZE, 16> codes;
  float scales[TOKENS];
};

// The tokens stay in shared memory, so a stage holds only weights.
struct FusedOperands {
  using Acc = MmaAccumulator;
  using WeightLoader = TileLoader<Code, OUTPUTS, STAGE_K, 16, THREADS>;
  using Stage = WeightLoader::SmemTile;

  const QuantizedTokens& tokens;
  WeightLoader weights;
  View<const float, 1> weight_scales;
  int first_k;

  __device__ float token_scale(i64 token) const { return tokens.scales[token]; }
  __device__ float output_scale(i64 output) const { return weight_scales.at(output); }
  __device__ void prefetch(int k) const { weights.prefetch_first(k); }
  __device__ void load(Stage& stage, int k) const { weights.load(stage, k); }

  __device__ void multiply(WarpAcc<Acc>& acc, const Stage& stage, int stage_start, int offset) const {
    warp_mma_8bit(acc, stage, offset, tokens.codes, stage_start - first_k + offset, [](int, Fragment<Code>) {});
  }
};

struct SharedStorage {
  GemmStorage<FusedOperands> gemm;
  QuantizedTokens tokens;
  DsmemBuffer<AbsBits[TOKENS][TOKEN_WARPS]> amax;
};

// Sends this warp's part of each token's amax to every block of the cluster.
__device__ void send_amax(SharedStorage& shared, TokenQuantizer& quantizer) {
  const auto [above, below] = quantizer.range();
  const AbsBits amax = warp_reduce_max<TOKEN_THREADS>(maximum(above, below));
  const int token = threadIdx.x / TOKEN_THREADS, rank = lane_id() % TOKEN_THREADS;
  if (rank < CLUSTER) shared.amax.send(rank, shared.amax.own_slot()[token][warp_id() % TOKEN_WARPS], amax);
}

// Returns the amax of this thread's token over all of K. It waits for the cluster's other blocks.
__device__ AbsBits receive_amax(SharedStorage& shared) {
  const int token = threadIdx.x / TOKEN_THREADS;
  shared.amax.wait(threadIdx.x == 0);
  AbsBits amax = 0;
#pragma unroll
  for (int i = 0; i < CLUSTER * TOKEN_WARPS; ++i)
    amax = maximum(amax, shared.amax.from[i / TOKEN_WARPS][token][i % TOKEN_WARPS]);
  return amax;
}

__device__ void quantize(SharedStorage& shared, TokenQuantizer& quantizer, const Arguments& args, int k) {
  const float given_scale = GIVEN_SCALE ? *args.given_scale : 0;
  if constexpr (!GIVEN_SCALE || CHECKS_NAN) send_amax(shared, quantizer);
  const FastDivider divider{GIVEN_SCALE ? given_scale : args.rule(receive_amax(shared))};
  const int token = threadIdx.x / TOKEN_THREADS;
  auto store = [&](int column, CodeVector codes) {
    *reinterpret_cast<CodeVector*>(shared.tokens.codes.bytes + shared.tokens.codes.offset(token, column)) = codes;
  };
  // A token that holds an infinity has an infinite dynamic scale, so its results are NaN whatever its codes.
  quantizer.quantize([&](float x) { return GIVEN_SCALE ? divider.divide(x) : divider.divide_finite(x); }, store);
  // Past the end of K the weights are zeros, which must not be multiplied by a NaN.
  for (int column = k + threadIdx.x % TOKEN_THREADS * VEC_SIZE; column < ceil_div(k, WARP_K) * WARP_K;
       column += TOKEN_THREADS * VEC_SIZE)
    store(column, {});
  // The check for NaN comes last, when the other blocks' amax has had time to arrive.
  const bool has_nan = CHECKS_NAN && receive_amax(shared) > INFINITY_BITS;
  if (threadIdx.x % TOKEN_THREADS == 0)
    shared.tokens.scales[token] = has_nan ? __uint_as_float(NAN_BITS) : divider.scale;
}

constexpr int MIN_BLOCKS_PER_SM = (VECS_PER_THREAD <= 2 && TOKENS <= 4 && ROW_TILES <= 2 ? 1024 : 512) / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM) linear_8bit(const Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const BlockTile tile(args.params);
  const FusedOperands::WeightLoader weights(args.weights, tile.first_output, tile.outputs, tile.last_k);
  const FusedOperands operands{shared.tokens, weights, args.weight_scales, tile.first_k};
  if (threadIdx.x == 0) shared.amax.init();
  gemm(operands, tile, args.params, [&](auto start) {
    // The tokens are loaded first, as later loads would queue behind the weights.
    const int token = threadIdx.x / TOKEN_THREADS, k = maximum(tile.last_k - tile.first_k, 0);
    TokenQuantizer quantizer(&args.x.at(token, tile.first_k), 1, token < tile.tokens ? k : 0);
    start();
    quantize(shared, quantizer, args, k);
  });
}

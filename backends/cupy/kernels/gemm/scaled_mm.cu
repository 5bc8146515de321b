// The multistage int8 or fp8 GEMM, plain or GROUPED, with per-token and per-channel scales or with BLOCK_SCALES. It
// takes any operands, on any GPU from sm_80 on.
#include "gemm/multistage.cuh"
#include "gemm/warp_mma_8bit.cuh"

static_assert(CLUSTER == 1, "a block that finds no group exits at once");

struct Scales {
  View<const float, 2> tokens;   // [block of K, token]
  View<const float, 3> outputs;  // [group, block of K, output or block of N]
  View<const int, 1> zero_points;
};

struct Arguments {
  View<const Code, 2> tokens;
  View<const Code, 3> weights;
  Scales scales;
  View<const Size, 1> group_sizes;
  i64 groups;
  GemmParams params;
};

struct EightBitOperands {
  using Acc = Accumulator;
  using TokenLoader = TileLoader<Code, TOKENS, STAGE_K, TOKEN_COPY_BYTES, THREADS>;
  using WeightLoader = TileLoader<Code, OUTPUTS, STAGE_K, WEIGHT_COPY_BYTES, THREADS>;
  struct Stage {
    WeightLoader::SmemTile weights;
    TokenLoader::SmemTile tokens;
  };

  TokenLoader tokens;
  WeightLoader weights;
  Scales scales;
  BlockTile tile;

  __device__ void prefetch(int k) const { weights.prefetch_first(k); }

  __device__ void load(Stage& stage, int k) const {
    weights.load(stage.weights, k);
    tokens.load(stage.tokens, k);
  }

  // If PROMOTED, the tensor cores accumulate a warp's 128 columns separately. That partial sum is then promoted to
  // float32, which is where zero points and block scales apply.
  template <class T>
  __device__ void multiply(WarpAcc<T>& acc, const Stage& stage, int stage_start, int offset) const {
    static_assert(WARP_K == 128, "a warp's columns must be one block of the scales");
    MmaAccumulator weight_sums[ROW_TILES][4] = {};
    if constexpr (!PROMOTED) {
      accumulate(acc, weight_sums, stage, offset);
    } else {
      WarpAcc<MmaAccumulator> partial = {};
      accumulate(partial, weight_sums, stage, offset);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            const i64 token = tile.first_token + minimum(token_of(j, e), tile.tokens - 1);
            const i64 output = tile.first_output + minimum(16 * row_tile(i), tile.outputs - 1);
            acc[i][j][e] += promote(partial[i][j][e], weight_sums[i][e], (stage_start + offset) / 128, token, output);
          }
    }
  }

  __device__ float promote(MmaAccumulator sum, MmaAccumulator weight_sum, int block, i64 token, i64 output) const {
    if constexpr (ZERO_POINTS) return sum - i64(weight_sum) * scales.zero_points.at(token);
    if constexpr (BLOCK_SCALES) return sum * scales.tokens.at(block, token) * scales.outputs.at(0, block, output / 128);
    return sum;  // This case serves a K so long that int32 could overflow.
  }

  template <class T>
  __device__ void accumulate(WarpAcc<T>& acc, T (&weight_sums)[ROW_TILES][4], const Stage& stage, int offset) const {
    constexpr Pack<Code> ONES{0x01010101};
    warp_mma_8bit(acc, stage.weights, offset, stage.tokens, offset, [&](int i, Fragment<Code> a) {
      if constexpr (ZERO_POINTS) mma(weight_sums[i], a, ONES, ONES);
    });
  }

  __device__ float token_scale(i64 token) const { return BLOCK_SCALES ? 1 : scales.tokens.at(0, token); }
  __device__ float output_scale(i64 output) const { return BLOCK_SCALES ? 1 : scales.outputs.at(0, 0, output); }
};

// Returns this block's group and moves its tile there, or returns -1 if the block is not needed. Each group starts on a
// new tile of tokens, and the rows after the last group count as one more group, which is zeroed. The grid allows for
// the most blocks that any group sizes could need.
__device__ int find_group(const Arguments& args, BlockTile& tile) {
  const i64 m = args.params.m;
  i64 block = tile.first_token / TOKENS, start = 0;
  for (int group = 0; group <= args.groups; ++group) {
    const i64 size = group < args.groups ? clamp<i64>(args.group_sizes.at(group), 0, m - start) : m - start;
    if (block * TOKENS < size) {
      tile.first_token = start + block * TOKENS;
      tile.tokens = minimum<i64>(size - block * TOKENS, TOKENS);
      return group;
    }
    block -= ceil_div<i64>(size, TOKENS);
    start += size;
  }
  return -1;
}

extern "C" __global__ void __launch_bounds__(THREADS) scaled_mm(const Arguments args) {
  const GemmParams& params = args.params;
  BlockTile tile(params, GROUPED ? args.groups : 0);
  int group = 0;
  if constexpr (GROUPED) {
    pdl_wait();
    group = find_group(args, tile);
    for (int i = threadIdx.x; group == args.groups && i < tile.tokens * tile.outputs; i += THREADS)
      params.out[(tile.first_token + i / tile.outputs) * params.n + tile.first_output + i % tile.outputs] = Out{};
    if (group < 0 || group == args.groups) return;
  }
  Scales scales = args.scales;
  scales.outputs.data += group * scales.outputs.stride[0];
  const EightBitOperands operands{{args.tokens, tile.first_token, tile.tokens, tile.last_k},
                                  {args.weights.slice(group), tile.first_output, tile.outputs, tile.last_k},
                                  scales,
                                  tile};
  gemm(operands, tile, params, [](auto start) { start(); });
}

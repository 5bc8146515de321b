// The product of int8 or fp8 matrices, alone or GROUPED, with scales for each row and column or BLOCK_SCALES.
#include "gemm/warp_mma_8bit.cuh"
#include "gemm/multistage.cuh"

static_assert(CLUSTER == 1, "a block that finds no group leaves at once");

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
  Result result;
};

struct EightBitOperands {
  using Sum = Total;
  using TokenFeed = Feed<Code, TOKENS, STAGE_K, TOKEN_COPY_BYTES, THREADS>;
  using WeightFeed = Feed<Code, OUTPUTS, STAGE_K, WEIGHT_COPY_BYTES, THREADS>;
  struct Stage {
    WeightFeed::Target weights;
    TokenFeed::Target tokens;
  };

  TokenFeed tokens;
  WeightFeed weights;
  Scales scales;
  Share share;

  __device__ void prefetch(int k) const { weights.prefetch_first(k); }

  __device__ void fill(Stage& stage, int k) const {
    weights.fill(stage.weights, k);
    tokens.fill(stage.tokens, k);
  }

  // Where the total is not simply the tensor cores' sum, a warp's 128 columns are summed apart and then adjusted.
  template <class T>
  __device__ void multiply(WarpSums<T>& totals, const Stage& stage, int stage_start, int offset) const {
    static_assert(WARP_K == 128, "a warp's columns must be one block of the scales");
    Partial weight_sums[ROW_TILES][4] = {};
    if constexpr (!ADJUSTED) {
      accumulate(totals, weight_sums, stage, offset);
    } else {
      WarpSums<Partial> sums = {};
      accumulate(sums, weight_sums, stage, offset);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            const i64 token = share.first_token + smaller(token_of(j, e), share.tokens - 1);
            const i64 output = share.first_output + smaller(16 * row_tile(i), share.outputs - 1);
            totals[i][j][e] += adjust(sums[i][j][e], weight_sums[i][e], (stage_start + offset) / 128, token, output);
          }
    }
  }

  __device__ float adjust(Partial sum, Partial weight_sum, int block, i64 token, i64 output) const {
    if constexpr (ZERO_POINTS) return sum - i64(weight_sum) * scales.zero_points.at(token);
    if constexpr (BLOCK_SCALES) return sum * scales.tokens.at(block, token) * scales.outputs.at(0, block, output / 128);
    return sum;  // Into float32, for a K so long that int32 could overflow.
  }

  template <class T>
  __device__ void accumulate(WarpSums<T>& sums, T (&weight_sums)[ROW_TILES][4], const Stage& stage, int offset) const {
    constexpr Pack<Code> ONES{0x01010101};
    multiply_8bit(sums, stage.weights, offset, stage.tokens, offset, [&](int i, Fragment<Code> a) {
      if constexpr (ZERO_POINTS) mma(weight_sums[i], a, ONES, ONES);
    });
  }

  __device__ float token_scale(i64 token) const { return BLOCK_SCALES ? 1 : scales.tokens.at(0, token); }
  __device__ float output_scale(i64 output) const { return BLOCK_SCALES ? 1 : scales.outputs.at(0, 0, output); }
};

// Each group starts on a new block of tokens, and the rows after the last group count as one more. The grid allows for
// the most blocks that any sizes could need. Returns this block's group, or -1 if it is not needed.
__device__ int find_group(const Arguments& args, Share& share) {
  const i64 m = args.result.m;
  i64 block = share.first_token / TOKENS, start = 0;
  for (int group = 0; group <= args.groups; ++group) {
    const i64 size = group < args.groups ? clamp<i64>(args.group_sizes.at(group), 0, m - start) : m - start;
    if (block * TOKENS < size) {
      share.first_token = start + block * TOKENS;
      share.tokens = smaller<i64>(size - block * TOKENS, TOKENS);
      return group;
    }
    block -= ceil_div<i64>(size, TOKENS);
    start += size;
  }
  return -1;
}

extern "C" __global__ void __launch_bounds__(THREADS) scaled_mm(const Arguments args) {
  const Result& result = args.result;
  Share share(result, GROUPED ? args.groups : 0);
  int group = 0;
  if constexpr (GROUPED) {
    wait_for_previous_kernel();
    group = find_group(args, share);
    for (int i = threadIdx.x; group == args.groups && i < share.tokens * share.outputs; i += THREADS)
      result.out[(share.first_token + i / share.outputs) * result.n + share.first_output + i % share.outputs] = Out{};
    if (group < 0 || group == args.groups) return;
  }
  Scales scales = args.scales;
  scales.outputs.data += group * scales.outputs.stride[0];
  const EightBitOperands operands{{args.tokens, share.first_token, share.tokens, share.last_k},
                                  {args.weights.slice(group), share.first_output, share.outputs, share.last_k},
                                  scales,
                                  share};
  product(operands, share, result, [](auto start) { start(); });
}

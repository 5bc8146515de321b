// A few tokens, quantized and multiplied by int8 or fp8 weights in one kernel, on the frame of product.cuh.
//
// A block quantizes the tokens into shared memory while its first weights are on their way. So that it need not do so
// for all of K, the CLUSTER blocks of a cluster take the same outputs and a slice of K each. They write to each other
// twice: the largest magnitude in each slice of a token, and their sums, of which each block finishes a share.
#include "hopper/mailbox.cuh"
#include "product.cuh"
#include "span.cuh"

constexpr int TEAM = THREADS / TOKENS, TEAM_WARPS = ceil_div(TEAM, 32), OWNED = OUTPUTS / CLUSTER;

struct Arguments {
  View<const In, 2> x;
  View<const Code, 2> weights;
  View<const float, 1> weight_scales;
  const float* given_scale;
  Result result;
  ScaleRule rule;
};

using TokenTile = Tile<Code, TOKENS, SLICE, 16>;

struct ResidentTokens {
  using Sum = Partial;
  using WeightFeed = Feed<Code, OUTPUTS, STAGE_K, 16, THREADS>;
  using Stage = WeightFeed::Target;

  const TokenTile& tokens;
  WeightFeed weights;

  __device__ void fill(Stage& stage, int k) const { weights.fill(stage, k); }

  __device__ void multiply(WarpSums<Sum>& sums, const Stage& stage, int stage_start, int offset) const {
#pragma unroll
    for (int k = 0; k < WARP_K; k += 64) {
      Fragment<Code> b[TOKEN_TILES];
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j) b[j] = tokens.b_fragments(8 * j, stage_start + offset + k);
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i) {
          const Fragment<Code> a = stage.a_fragment(16 * Share::row_tile(i), offset + k + 32 * half);
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; ++j) mma(sums[i][j], a, b[j].at[2 * half], b[j].at[2 * half + 1]);
        }
    }
  }
};

struct Shared {
  Pipeline<ResidentTokens> pipeline;
  TokenTile tokens;
  Mailbox<float[TOKENS][OWNED]> sums;
  Mailbox<Magnitude[TOKENS][TEAM_WARPS]> magnitudes;
  float token_scales[TOKENS];
};

__device__ float agree_on_scale(Shared& shared, Span<TEAM>& span, const ScaleRule& rule) {
  const auto [above, below] = span.reach();
  const Magnitude mine = largest_of<TEAM>(larger(above, below));
  const int token = threadIdx.x / TEAM, block = lane() % TEAM;
  if (block < CLUSTER) shared.magnitudes.send(block, shared.magnitudes.mine()[token][warp() % TEAM_WARPS], mine);
  shared.magnitudes.wait();
  Magnitude largest = 0;
#pragma unroll
  for (int i = 0; i < CLUSTER * TEAM_WARPS; ++i)
    largest = larger(largest, shared.magnitudes.from[i / TEAM_WARPS][token][i % TEAM_WARPS]);
  return rule(largest);
}

__device__ void quantize(Shared& shared, Span<TEAM>& span, const Arguments& args, int k) {
  const Divider divider{GIVEN_SCALE ? *args.given_scale : agree_on_scale(shared, span, args.rule)};
  const int token = threadIdx.x / TEAM;
  auto store = [&](int column, CodeRun run) {
    *reinterpret_cast<CodeRun*>(shared.tokens.bytes + TokenTile::place(token, column)) = run;
  };
  // A token that holds an infinity has an infinite scale of its own, and its results are NaN whatever its codes.
  span.encode([&](float x) { return GIVEN_SCALE ? divider.any(x) : divider.finite(x); }, store);
  // Past the end of K the weights are zeros, which must not meet a NaN.
  for (int column = k + threadIdx.x % TEAM * RUN; column < ceil_div(k, WARP_K) * WARP_K; column += TEAM * RUN)
    store(column, {});
  if (threadIdx.x % TEAM == 0) shared.token_scales[token] = divider.scale;
}

__device__ void send_sums(Shared& shared) {
#pragma unroll
  for (int i = 4 * threadIdx.x; i < TOKENS * OUTPUTS; i += 4 * THREADS) {
    const int token = i / OUTPUTS, column = i % OUTPUTS;
    auto sum = [&](int next) { return shared.pipeline.sum(token, column + next); };
    float4& to = reinterpret_cast<float4&>(shared.sums.mine()[token][column % OWNED]);
    shared.sums.send(column / OWNED, to, float4{sum(0), sum(1), sum(2), sum(3)});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) linear_8bit(const Arguments args) {
  Shared& shared = shared_as<Shared>();
  const Result& result = args.result;
  const i64 first_output = i64(blockIdx.x / CLUSTER) * OUTPUTS;
  const int first_k = place_in_cluster() * SLICE, k = clamp<int>(result.k - first_k, 0, SLICE);
  const View<const Code, 2> weights{args.weights.data + first_k, {args.weights.stride[0], 1}};
  const int outputs = smaller<i64>(result.n - first_output, OUTPUTS);
  const ResidentTokens operands{shared.tokens, {weights, first_output, outputs, k}};

  operands.weights.prefetch_first();
  if (threadIdx.x == 0) shared.sums.open(), shared.magnitudes.open();
  share_barriers();
  wait_for_previous_kernel();

  // The tokens are asked for first, as later loads would queue behind the weights.
  Span<TEAM> span(&args.x.at(threadIdx.x / TEAM, first_k), 1, threadIdx.x / TEAM < result.m ? k : 0);
  const int column = threadIdx.x % OWNED;
  const i64 output = first_output + place_in_cluster() * OWNED + column;
  const float output_scale = args.weight_scales.at(smaller(output, result.n - 1));
  const Bias bias = result.bias.data ? result.bias.at(smaller(output, result.n - 1)) : Bias{};
  shared.pipeline.start(operands, k);
  quantize(shared, span, args, k);
  shared.pipeline.run(operands, k);
  send_sums(shared);
  shared.sums.wait();

  if (output >= result.n || threadIdx.x >= THREADS / OWNED * OWNED) return;
  for (int token = threadIdx.x / OWNED; token < result.m; token += THREADS / OWNED) {
    float sum = 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) sum += shared.sums.from[block][token][column];
    sum = sum * shared.token_scales[token] * output_scale + to_float(bias);
    result.out[token * result.n + output] = from_float<Out>(sum);
  }
}

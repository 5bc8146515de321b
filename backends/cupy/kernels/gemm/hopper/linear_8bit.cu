// A few tokens, quantized and multiplied by int8 or fp8 weights in one kernel, on the frame of product.cuh.
//
// A block quantizes the tokens into shared memory while its first weights are on their way. So that it need not do so
// for all of K, the blocks of a cluster take a SLICE each, and tell each other the largest magnitudes that they found.
#include "gemm/warp_mma_8bit.cuh"
#include "gemm/multistage.cuh"
#include "common/group_quantizer.cuh"

constexpr int TEAM = THREADS / TOKENS, TEAM_WARPS = ceil_div(TEAM, 32);

struct Arguments {
  View<const In, 2> x;
  View<const Code, 2> weights;
  View<const float, 1> weight_scales;
  const float* given_scale;
  Result result;
  ScaleRule rule;
};

struct Quantized {
  Tile<Code, TOKENS, SLICE, 16> codes;
  float scales[TOKENS];
};

struct ResidentTokens {
  using Sum = Partial;
  using WeightFeed = Feed<Code, OUTPUTS, STAGE_K, 16, THREADS>;
  using Stage = WeightFeed::Target;

  const Quantized& tokens;
  WeightFeed weights;
  View<const float, 1> weight_scales;
  int first_k;

  __device__ float token_scale(i64 token) const { return tokens.scales[token]; }
  __device__ float output_scale(i64 output) const { return weight_scales.at(output); }
  __device__ void prefetch(int k) const { weights.prefetch_first(k); }
  __device__ void fill(Stage& stage, int k) const { weights.fill(stage, k); }

  __device__ void multiply(WarpSums<Sum>& sums, const Stage& stage, int stage_start, int offset) const {
    multiply_8bit(sums, stage, offset, tokens.codes, stage_start - first_k + offset, [](int, Fragment<Code>) {});
  }
};

struct Shared {
  Workspace<ResidentTokens> workspace;
  Quantized tokens;
  Mailbox<Magnitude[TOKENS][TEAM_WARPS]> magnitudes;
};

__device__ void send_magnitude(Shared& shared, Span<TEAM>& span) {
  const auto [above, below] = span.reach();
  const Magnitude mine = largest_of<TEAM>(larger(above, below));
  const int token = threadIdx.x / TEAM, block = lane() % TEAM;
  if (block < CLUSTER) shared.magnitudes.send(block, shared.magnitudes.mine()[token][warp() % TEAM_WARPS], mine);
}

// Of this thread's token, over all of K. It waits for the cluster's other blocks.
__device__ Magnitude largest_magnitude(Shared& shared) {
  const int token = threadIdx.x / TEAM;
  shared.magnitudes.wait(threadIdx.x == 0);
  Magnitude largest = 0;
#pragma unroll
  for (int i = 0; i < CLUSTER * TEAM_WARPS; ++i)
    largest = larger(largest, shared.magnitudes.from[i / TEAM_WARPS][token][i % TEAM_WARPS]);
  return largest;
}

__device__ void quantize(Shared& shared, Span<TEAM>& span, const Arguments& args, int k) {
  const float given_scale = GIVEN_SCALE ? *args.given_scale : 0;
  if constexpr (!GIVEN_SCALE || SEEKS_NAN) send_magnitude(shared, span);
  const Divider divider{GIVEN_SCALE ? given_scale : args.rule(largest_magnitude(shared))};
  const int token = threadIdx.x / TEAM;
  auto store = [&](int column, CodeRun run) {
    *reinterpret_cast<CodeRun*>(shared.tokens.codes.bytes + shared.tokens.codes.place(token, column)) = run;
  };
  // A token that holds an infinity has an infinite scale of its own, and its results are NaN whatever its codes.
  span.encode([&](float x) { return GIVEN_SCALE ? divider.any(x) : divider.finite(x); }, store);
  // Past the end of K the weights are zeros, which must not meet a NaN.
  for (int column = k + threadIdx.x % TEAM * RUN; column < ceil_div(k, WARP_K) * WARP_K; column += TEAM * RUN)
    store(column, {});
  // Asked last, when the other blocks' magnitudes have had time to arrive.
  const bool has_nan = SEEKS_NAN && largest_magnitude(shared) > INFINITE;
  if (threadIdx.x % TEAM == 0) shared.tokens.scales[token] = has_nan ? __uint_as_float(NOT_A_NUMBER) : divider.scale;
}

extern "C" __global__ void __launch_bounds__(THREADS, (HELD <= 2 && TOKENS <= 4 && ROW_TILES <= 2 ? 1024 : 512) / THREADS)
    linear_8bit(const Arguments args) {
  Shared& shared = shared_as<Shared>();
  const Share share(args.result);
  const ResidentTokens::WeightFeed weights(args.weights, share.first_output, share.outputs, share.last_k);
  const ResidentTokens operands{shared.tokens, weights, args.weight_scales, share.first_k};
  if (threadIdx.x == 0) shared.magnitudes.open();
  product(operands, share, args.result, [&](auto start) {
    // The tokens are asked for first, as later loads would queue behind the weights.
    const int token = threadIdx.x / TEAM, k = larger(share.last_k - share.first_k, 0);
    Span<TEAM> span(&args.x.at(token, share.first_k), 1, token < share.tokens ? k : 0);
    start();
    quantize(shared, span, args, k);
  });
}

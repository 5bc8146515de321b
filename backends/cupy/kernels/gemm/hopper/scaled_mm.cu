// The product of int8 or fp8 matrices on Hopper, alone or GROUPED, with scales for each row and column or BLOCK_SCALES.
//
// A block stays on its SM, and computes one tile of TOKENS x OUTPUTS after another. Its warps have different jobs:
//
//   one has the copy engine fetch operands --> ring of STAGES --.
//   one fetches block scales ----------------> BlockScales -----+--> a warpgroup for each 64 tokens --> Outbox
//   one fetches the tile's scales and bias --> Terms -----------'
//
// The blocks of a cluster lie one below the other, and each fetches its share of their weights for all.
#include "gemm/hopper/scaled_mm_consumer.cuh"
#include "gemm/hopper/tile_scheduler.cuh"

constexpr int MULTIPLYING_WARPS = 4 * ceil_div(TOKENS, 64), THREADS = 32 * (MULTIPLYING_WARPS + 4);
constexpr bool NEEDS_REGISTERS = MULTIPLYING_WARPS == 8 && OUTPUTS >= (PROMOTED ? 80 : 144);

struct Maps {
  const TensorMap &tokens, &tail, &weights;
};

struct Arguments {
  View<const float, 2> token_scales;   // [block of K, token]
  View<const float, 3> output_scales;  // [group, block of K, output or block of N]
  View<const int, 1> zero_points;
  View<const float, 1> weight_sums;  // Along K, for the zero points.
  View<const Bias, 1> bias;
  Results out;  // Contiguous if GROUPED.
  Extent extent;
};

__device__ void fetch_operands(Shared& shared, Maps maps, const Extent& extent) {
  // Asking L2 for more than this slows the kernel that is still running.
  if (Schedule first(extent); !GROUPED && first.advance()) {
    const int row = first.job().first_output;
    for (int k = 0; k < smaller<int>(extent.k, 512); k += 128)
      if (elected()) WeightTile::prefetch(maps.weights, row, k);
  }
  wait_for_previous_kernel();
  Turn turn;
  for (Schedule schedule(extent); schedule.advance();) {
    const Job job = schedule.job();
    const int rows = GROUPED ? TOKENS : clamp(job.tokens, 0, TOKENS);
    for (int k = 0; k < int(extent.k); k += STAGE_K, turn.advance()) {
      shared.ring.wait_until_empty(turn);
      if (!elected()) continue;
      Stage& stage = shared.stages[turn.slot];
      Barrier& full = shared.ring.full[turn.slot];
      full.arrive_announcing(sizeof(stage.weights) + DEPTH * rows * 128);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        stage.weights[d].load(maps.weights, full, job.group, job.first_output, k + 128 * d);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (rows == TOKENS)
          stage.tokens[d].load(maps.tokens, full, 0, job.first_token, k + 128 * d);
        else if (rows)
          stage.tokens[d].load_tail(maps.tail, full, job.first_token, k + 128 * d);
    }
  }
  shared.ring.outlast_sharers(turn);
}

// Lanes run along K, as the scales usually do. Across tokens, each lane's copy would cost shared memory a cycle that
// the tensor cores need.
__device__ void fetch_block_scales(Shared& shared, const Arguments& args) {
  wait_for_previous_kernel();
  constexpr int ROWS = 32 / SCALE_BLOCKS;
  const int blocks = ceil_div<int>(args.extent.k, 128), place = lane() % SCALE_BLOCKS, first = lane() / SCALE_BLOCKS;
  Ring<2>::Turn turn;
  for (Schedule schedule(args.extent); schedule.advance();) {
    const Job job = schedule.job();
    for (int block = place; block - place < blocks; block += SCALE_BLOCKS, turn.advance()) {
      shared.scales_ring.wait_until_empty(turn);
      BlockScales& to = shared.block_scales[turn.slot];
      const float* from = &args.token_scales.at(block, job.first_token + first);
#pragma unroll 4
      for (int i = first; i < smaller(job.tokens, TOKENS); i += ROWS, from += ROWS * args.token_scales.stride[1])
        copy_async<4>(&to.tokens[i][place], from, block < blocks);
      for (int i = first; i < OUTPUTS / SPAN; i += ROWS) {
        const int output = job.first_output + i * SPAN;
        copy_async<4>(&to.outputs[i][place], &args.output_scales.at(job.group, block, output / 128),
                      block < blocks && output < args.extent.n);
      }
      shared.scales_ring.full[turn.slot].arrive_after_copies();
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

__device__ void fetch_terms(Shared& shared, const Arguments& args) {
  wait_for_previous_kernel();
  Terms& terms = shared.terms;
  Ring<1>::Turn turn;
  for (Schedule schedule(args.extent); schedule.advance(); turn.advance()) {
    const Job job = schedule.job();
    shared.terms_ring.wait_until_empty(turn);
#pragma unroll 2
    for (int i = lane(); i < OUTPUTS; i += 32) {
      const int output = smaller<int>(job.first_output + i, args.extent.n - 1);
      terms.outputs[i / 2].scale[i % 2] = BLOCK_SCALES ? 1 : args.output_scales.at(job.group, 0, output);
      terms.outputs[i / 2].bias[i % 2] = args.bias.data ? to_float(args.bias.at(output)) : 0;
      if constexpr (ZERO_POINTS) terms.weight_sums[i] = args.weight_sums.at(output);
    }
#pragma unroll 2
    for (int i = lane(); i < TOKENS; i += 32) {
      const int token = smaller<int>(job.first_token + i, args.extent.m - 1);
      terms.token_scales[i] = BLOCK_SCALES ? 1 : args.token_scales.at(0, token);
      if constexpr (ZERO_POINTS) terms.zero_points[i] = args.zero_points.at(token);
    }
    shared.terms_ring.full->arrive();
  }
}

__device__ void clear_spare_rows(const Arguments& args) {
  wait_for_previous_kernel();
  const i64 start = Schedule(args.extent).end_of_last_group() * args.extent.n, end = args.extent.m * args.extent.n;
  for (i64 i = start + (blockIdx.x * 32 + lane()) * RUN; i < end; i += gridDim.x * 32 * RUN)
    *reinterpret_cast<OutRun*>(args.out.data + i) = {};
}

__device__ void multiply_tiles(Shared& shared, const TensorMap& results, const Arguments& args, int warp) {
  Outbox outbox(shared.trays[warp % (TOKENS / 16)], results, args.out, args.extent.n);
  Multiplier multiplier{shared, outbox, 16 * warp, ceil_div<int>(args.extent.k, STAGE_K)};
  Ring<1>::Turn turn;
  wait_for_previous_kernel();
  for (Schedule schedule(args.extent); schedule.advance(); turn.advance()) {
    const Job job = schedule.job();
    const int tokens = smaller(job.tokens, TOKENS);
    if (tokens > warp / 4 * 64) {
      Sums sums = {};
      multiplier.multiply(sums);
      shared.terms_ring.wait_until_full(turn);
      if (tokens > 16 * warp) multiplier.finish(sums, job.first_token, tokens, job.first_output);
    } else {
      multiplier.pass();
      shared.terms_ring.wait_until_full(turn);
    }
    shared.terms_ring.empty->arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    scaled_mm(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap tail,
              const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap results,
              const __grid_constant__ Arguments args) {
  Shared& shared = shared_as<Shared>();
  const int warp = uniform_warp(), role = warp - MULTIPLYING_WARPS;
  if (role == 0) {
    if (elected()) prefetch_descriptions(weights, tokens, tail, results);
    shared.ring.expect(1, SHARERS * MULTIPLYING_WARPS);
    shared.scales_ring.expect(32, 32 * MULTIPLYING_WARPS);
    shared.terms_ring.expect(32, 32 * MULTIPLYING_WARPS);
  }
  share_barriers();
  if (role >= 0) {
    if constexpr (NEEDS_REGISTERS) give_up_registers<2>();
    if (role == 0) fetch_operands(shared, {tokens, tail, weights}, args.extent);
    if (role == 1) fetch_terms(shared, args);
    if (role == 2 && BLOCK_SCALES) fetch_block_scales(shared, args);
    if (role == 3 && GROUPED) clear_spare_rows(args);
  } else {
    if constexpr (NEEDS_REGISTERS) take_registers<2>();
    multiply_tiles(shared, results, args, warp);
  }
}

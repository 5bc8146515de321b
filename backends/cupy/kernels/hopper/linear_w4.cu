// The product of 16-bit or int8 tokens and 4-bit weights in fragment_layout.py's order, on Hopper.
//
// wgmma takes only its 64-row operand from registers, so this computes the transposed product: each warp expands the
// weights of 16 outputs, and multiplies them by all the tile's TOKENS. Otherwise it is built as hopper/scaled_mm.cu is,
// with the blocks of a cluster side by side and sharing their tokens.
#include "hopper/w4_multiplier.cuh"
#include "hopper/schedule.cuh"

constexpr int THREADS = 32 * (TILES + 4);
constexpr bool NEEDS_REGISTERS = TILES == 8 && TOKENS * (INTEGER ? 2 : 1) >= 192;

struct Maps {
  const TensorMap &tokens, &codes, &scales, &zeros;
};

struct Arguments {
  const float* token_scales;
  View<const Bias, 1> bias;
  Out* out;
  Extent extent;
};

__device__ void fetch_operands(Shared& shared, Maps maps, const Extent& extent) {
  if (Schedule first(extent); first.advance()) {
    const int tile = first.job().first_output / 16;
    for (int k = 0; k < smaller<int>(extent.k, PREFETCH); k += STAGE_K)
      if (elected()) maps.codes.prefetch(tile, k / 64, 0);
    if (elected()) maps.scales.prefetch(tile, 0, 0), maps.zeros.prefetch(tile, 0, 0);
  }
  wait_for_previous_kernel();
  Turn turn;
  for (Schedule schedule(extent); schedule.advance();) {
    const Job job = schedule.job();
    const int tile = job.first_output / 16;
    for (u32 k = 0; k < u32(extent.k); k += STAGE_K, turn.advance()) {
      shared.ring.wait_until_empty(turn);
      if (!elected()) continue;
      Stage& stage = shared.stages[turn.slot];
      Barrier& full = shared.ring.full[turn.slot];
      full.arrive_announcing(sizeof(stage.tokens) + sizeof(stage.codes) + sizeof(stage.scales) + sizeof(stage.zeros));
      maps.codes.load<1>(stage.codes, full, tile, k / 64, 0);
      maps.scales.load<1>(stage.scales, full, tile, k / GROUP_WIDTH, 0);
      maps.zeros.load<1>(stage.zeros, full, tile, k / GROUP_WIDTH, 0);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) stage.tokens[d].load(maps.tokens, full, 0, job.first_token, k + LINE_K * d);
    }
  }
  shared.ring.outlast_cluster(turn);
}

__device__ void fetch_terms(Shared& shared, const Arguments& args) {
  wait_for_previous_kernel();
  Ring<1>::Turn turn;
  for (Schedule schedule(args.extent); schedule.advance(); turn.advance()) {
    const Job job = schedule.job();
    shared.terms_ring.wait_until_empty(turn);
    for (int i = lane(); i < OUTPUTS; i += 32) {
      const bool live = args.bias.data && job.first_output + i < args.extent.n;
      shared.terms.bias[i] = live ? to_float(args.bias.at(job.first_output + i)) : 0;
    }
    for (int i = lane(); INTEGER && i < smaller(job.tokens, TOKENS); i += 32)
      shared.terms.token_scales[i] = args.token_scales[job.first_token + i];
    shared.terms_ring.full->arrive();
  }
}

__device__ void multiply_tiles(Shared& shared, const TensorMap& results, const Arguments& args, int warp) {
  Outbox outbox(shared.trays[warp], results, args.out, args.extent.n);
  Multiplier<In> multiplier{{shared, warp, int(args.extent.k)}};
  Ring<1>::Turn turn;
  wait_for_previous_kernel();
  for (Schedule schedule(args.extent); schedule.advance(); turn.advance()) {
    const Job job = schedule.job();
    Sums sums = {};
    multiplier.multiply(sums);
    shared.terms_ring.wait_until_full(turn);
    const Terms& terms = shared.terms;
    const float bias[] = {terms.bias[16 * warp + quad()], terms.bias[16 * warp + quad() + 8]};
    auto values = [&](int token, int lower) {
      const float2 scales = INTEGER ? reinterpret_cast<const float2*>(terms.token_scales + token)[member()] : float2{1, 1};
      const float* pair = sums + token / 2 + 2 * lower;
      return pack<Out>(pair[0] * scales.x + bias[lower], pair[1] * scales.y + bias[lower]);
    };
    outbox.send(values, job.first_token, job.tokens, job.first_output + 16 * warp);
    __syncwarp();
    if (lane() == 0) shared.terms_ring.empty->arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    linear_w4(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap codes,
              const __grid_constant__ TensorMap scales, const __grid_constant__ TensorMap zeros,
              const __grid_constant__ TensorMap results, const __grid_constant__ Arguments args) {
  Shared& shared = shared_as<Shared>();
  const int warp = uniform_warp(), role = warp - TILES;
  if (role == 0) {
    if (elected()) prefetch_descriptions(codes, scales, zeros, tokens, results);
    shared.ring.expect(1, CLUSTER * TILES);
    shared.terms_ring.expect(32, TILES);
  }
  share_barriers();
  if (role >= 0) {
    if constexpr (NEEDS_REGISTERS) give_up_registers();
    if (role == 0) fetch_operands(shared, {tokens, codes, scales, zeros}, args.extent);
    if (role == 1) fetch_terms(shared, args);
  } else {
    if constexpr (NEEDS_REGISTERS) take_registers();
    multiply_tiles(shared, results, args, warp);
  }
}

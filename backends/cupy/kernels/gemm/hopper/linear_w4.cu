// The product of 16-bit or int8 tokens and 4-bit weights in fragment_layout.py's order, on Hopper.
//
// wgmma takes only its 64-row operand from registers, so this computes the transposed product: each warp expands the
// weights of 16 outputs, and multiplies them by all the tile's TOKENS. Otherwise it is built as hopper/scaled_mm.cu is.
//
// The two blocks of a cluster either lie side by side and share their tokens, or with SPLITS take half of K each. Then
// a cluster has only one tile, and every other warp of each block finishes its outputs for both.
#include "gemm/hopper/tile_scheduler.cuh"
#include "gemm/hopper/w4_consumers.cuh"

constexpr int THREADS = 32 * (TILES + 4);
constexpr bool NEEDS_REGISTERS = TOKENS * (INTEGER ? 2 : 1) >= 192 && TILES > 4;

template <class T> struct MultiplierFor { using Type = FloatMultiplier<T>; };
template <> struct MultiplierFor<Int8> { using Type = IntegerMultiplier<int>; };
using Multiplier = MultiplierFor<In>::Type;

struct Maps {
  const TensorMap &tokens, &tail, &codes, &scales, &zeros;
};

struct Arguments {
  const float* token_scales;
  View<const Bias, 1> bias;
  Results out;
  Extent extent;
};

// This block's columns.
__device__ int2 part_of(int k) {
  const int length = ceil_div(k, SPLITS * STAGE_K) * STAGE_K, first = place_in_cluster() % SPLITS * length;
  return {first, smaller(first + length, k)};
}

__device__ void fetch_operands(Shared& shared, Maps maps, const Extent& extent) {
  const auto [first_k, last_k] = part_of(extent.k);
  if (Schedule first(extent); first.advance()) {
    const int tile = first.job().first_output / 16, group = first_k / GROUP_WIDTH;
    for (int k = first_k; k < smaller(last_k, first_k + 1024); k += STAGE_K)
      if (elected()) maps.codes.prefetch(tile, k / 64, 0);
    if (elected()) maps.scales.prefetch(tile, group, 0), maps.zeros.prefetch(tile, group, 0);
  }
  wait_for_previous_kernel();
  Turn turn;
  for (Schedule schedule(extent); schedule.advance();) {
    const Job job = schedule.job();
    const int tile = job.first_output / 16, rows = smaller(job.tokens, TOKENS);
    for (u32 k = first_k; k < u32(last_k); k += STAGE_K, turn.advance()) {
      shared.ring.wait_until_empty(turn);
      if (!elected()) continue;
      Stage& stage = shared.stages[turn.slot];
      Barrier& full = shared.ring.full[turn.slot];
      full.arrive_announcing(DEPTH * rows * 128 + sizeof(stage.codes) + sizeof(stage.scales) + sizeof(stage.zeros));
      maps.codes.load<1>(stage.codes, full, tile, k / 64, 0);
      maps.scales.load<1>(stage.scales, full, tile, k / GROUP_WIDTH, 0);
      maps.zeros.load<1>(stage.zeros, full, tile, k / GROUP_WIDTH, 0);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (rows == TOKENS)
          stage.tokens[d].load(maps.tokens, full, 0, job.first_token, k + LINE_K * d);
        else
          stage.tokens[d].load_tail(maps.tail, full, job.first_token, k + LINE_K * d);
    }
  }
  shared.ring.outlast_sharers(turn);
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
      (&shared.terms.token_scales->x)[i] = args.token_scales[job.first_token + i];
    shared.terms_ring.full->arrive();
  }
}

// Returns whether this warp now holds the whole sums.
__device__ bool join_halves(Shared& shared, Sums& sums, int warp) {
  auto& mailbox = shared.other_halves[warp / SPLITS];
  const bool mine = warp % SPLITS == place_in_cluster();
  if (mine) mailbox.wait(lane() == 0);
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) {
    float* four = sums + 4 * i;
    const float4& other = mailbox.mine()[i][lane()];
    if (mine)
      four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
    else
      mailbox.send(warp % SPLITS, other, float4{four[0], four[1], four[2], four[3]});
  }
  return mine;
}

__device__ void multiply_tiles(Shared& shared, const TensorMap& results, const Arguments& args, int warp) {
  Outbox outbox(shared.trays[warp / SPLITS], results, args.out, args.extent.n);
  const auto [first_k, last_k] = part_of(args.extent.k);
  Multiplier multiplier{{shared, warp, first_k, last_k}};
  Ring<1>::Turn turn;
  wait_for_previous_kernel();
  for (Schedule schedule(args.extent); schedule.advance(); turn.advance()) {
    const Job job = schedule.job();
    Sums sums = {};
    multiplier.multiply(sums);
    if (SPLITS > 1 && !join_halves(shared, sums, warp)) break;
    shared.terms_ring.wait_until_full(turn);
    const Terms& terms = shared.terms;
    const float bias[] = {terms.bias[16 * warp + quad()], terms.bias[16 * warp + quad() + 8]};
    auto values = [&](int token, int lower) {
      const float2 scales = INTEGER ? terms.token_scales[token / 2 + member()] : float2{1, 1};
      const float* pair = sums + token / 2 + 2 * lower;
      return pack<Out>(pair[0] * scales.x + bias[lower], pair[1] * scales.y + bias[lower]);
    };
    outbox.send(values, job.first_token, job.tokens, job.first_output + 16 * warp);
    shared.terms_ring.empty->arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    linear_w4(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap tail,
              const __grid_constant__ TensorMap codes, const __grid_constant__ TensorMap scales,
              const __grid_constant__ TensorMap zeros, const __grid_constant__ TensorMap results,
              const __grid_constant__ Arguments args) {
  Shared& shared = shared_as<Shared>();
  const int warp = uniform_warp(), role = warp - TILES;
  if (role == 0) {
    if (elected()) prefetch_descriptions(codes, scales, zeros, tokens, tail, results);
    shared.ring.expect(1, SHARERS * TILES);
    shared.terms_ring.expect(32, 32 * TILES);
    if (SPLITS > 1 && lane() < TILES / SPLITS) shared.other_halves[lane()].open();
  }
  share_barriers();
  if (role >= 0) {
    if constexpr (NEEDS_REGISTERS) give_up_registers<TILES / 4>();
    if (role == 0) fetch_operands(shared, {tokens, tail, codes, scales, zeros}, args.extent);
    if (role == 1) fetch_terms(shared, args);
  } else {
    if constexpr (NEEDS_REGISTERS) take_registers<TILES / 4>();
    multiply_tiles(shared, results, args, warp);
  }
}

// The persistent, warp-specialized GEMV for Hopper: out[m, n] = tokens[m, K] * weights[n, K]^T, for m up to 16.
//
// Each SM has one block, which takes an equal range of the weight's tiles of 16 rows. The tokens are thus prepared once
// for each SM, and stay in shared memory. That makes it cheap to fuse the residual add and the RMSNorm (token_row.cuh).
// Tokens that need no preparation come by bulk copies (COPIES_TOKENS), which are multicast over a CLUSTER of blocks.
//
//   producer warp   streams each tile through a pipeline of STAGES stages, STAGE_K columns at a time, by bulk copies
//   MMA warps       divide a stage's columns (sliced-K), and hand each tile's partial sums on
//   epilogue warps  add those in a fixed order, and apply the scales, the bias and, if GATED, the SiLU gate
//
// `Operands` holds the weight's tensors, and supplies what depends on their format:
//
//   Stage, for_each_piece(stage, tile, k, visit)   calls `visit(to, from, bytes)` for each contiguous piece of a stage
//   Tokens                                         their form in shared memory, with `store(row, rule)` and `scale`
//   TokenFragments                                 a warp's B operands for a stage, with `load`
//   Accumulators                                   a warp's sums for a tile, with `multiply` and `store`
//   output_scale, prefetch_output_scale
#pragma once
#include "common/scale_rule.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemv/token_row.cuh"
#include "moe/gating.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/griddepcontrol.cuh"
#include "ptx/pdl.cuh"

constexpr int EPILOGUE_THREADS = 32 * EPILOGUE_WARPS, THREADS = MMA_THREADS + EPILOGUE_THREADS + 32;
constexpr int STAGE_K = WARPS * WARP_K, STAGES_PER_TILE = ceil_div(K, STAGE_K), PARTS = GATED ? 2 : 1;
static_assert(COPIES_TOKENS ? !NORMALIZES : TOKENS <= WARPS && CLUSTER == 1);
static_assert(K % WARP_K == 0, "a warp has all of its columns of a stage, or none");

// Returns the width of the stage that starts at column `k`.
__device__ inline u32 stage_columns(u32 k) { return K % STAGE_K ? minimum<u32>(STAGE_K, K - k) : STAGE_K; }

template <class Operands> struct GemvArguments {
  TokenViews tokens;
  Operands weights;
  View<const Bias, 1> bias;
  In* out;
  i64 n;  // This is the width of `out`, a multiple of 16 below 2^24. If GATED, the weight has twice as many rows.
  double eps;
  ScaleRule rule;
};

template <class Operands> class Gemv {
 public:
  __device__ explicit Gemv(const GemvArguments<Operands>& args)
      : shared(shared_storage<SharedStorage>()), args(args), out_tiles(u64(args.n) / 16),
        first(out_tiles * blockIdx.x / gridDim.x), tiles(PARTS * (out_tiles * (blockIdx.x + 1) / gridDim.x - first)) {}

  __device__ void run() {
    const int warp = uniform_warp_id();
    if (warp == 0) shared.loads.init(1, MMA_THREADS);
    if (warp == 1) shared.sums.init(MMA_THREADS, EPILOGUE_THREADS);
    if (warp == 2)
      for (int step = lane_id(); step < STAGES_PER_TILE; step += 32) shared.tokens_stored[step].init(1);
    if (warp == WARPS + EPILOGUE_WARPS && elect_one_sync()) prefetch_weights();
    fence_barrier_init_and_sync();
    if (warp < WARPS)
      multiply(warp);
    else if (warp < WARPS + EPILOGUE_WARPS)
      run_epilogue();
    else if (elect_one_sync())
      load_weights();
  }

 private:
  // The launcher computes its size.
  struct SharedStorage {
    typename Operands::Stage stages[STAGES];
    typename Operands::Tokens tokens;
    float partials[2][WARPS][TOKENS][16];
    TokenReduction<float> sum_squares;
    Pipeline<STAGES> loads;
    Pipeline<2> sums;
    Mbarrier tokens_stored[STAGES_PER_TILE];  // Only copied tokens arrive a stage's columns at a time.
  };

  // Returns the weight's tile that this block multiplies i-th. A tile of the gate is followed by its counterpart of up.
  __device__ u32 weight_tile(u32 i) const { return first + i / PARTS + i % PARTS * out_tiles; }

  template <class Visit> __device__ void for_each_piece(u32 step, u32 stage, Visit visit) const {
    const u32 tile = weight_tile(step / STAGES_PER_TILE), k = step % STAGES_PER_TILE * STAGE_K;
    args.weights.for_each_piece(shared.stages[stage], tile, k, visit);
  }

  // Prefetching more than about 32 KB would delay the previous kernel's loads by as much as it saves. But a norm
  // leaves memory idle for as long again.
  __device__ void prefetch_weights() const {
    constexpr u32 PREFETCHED = maximum<u32>((NORMALIZES ? 80 : 40) * 1024 / sizeof(typename Operands::Stage), 1);
    if (NORMALIZES && blockIdx.x % 16 == 0) prefetch_l2_bulk(args.tokens.norm_weight, K * sizeof(NormWeight));
#pragma unroll 1
    for (u32 step = 0; step < minimum<u32>(PREFETCHED, tiles * STAGES_PER_TILE); ++step)
      for_each_piece(step, 0, [](void*, const void* from, u32 bytes) { prefetch_l2_bulk(from, bytes); });
  }

  // With TOKENS_FIRST only one stage is requested before the tokens have arrived, which would queue behind the others.
  __device__ void load_weights() {
    const u32 steps = tiles * STAGES_PER_TILE;
    wait_for_previous_kernel();
    Pipeline<STAGES>::State state;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, state.advance()) {
      Mbarrier& full = shared.loads.full[state.index];
      u32 total = 0;
      for_each_piece(step, state.index, [&](void*, const void*, u32 bytes) { total += bytes; });
      if (step == steps - 1) launch_dependents();
      if (TOKENS_FIRST && step == 1) shared.tokens_stored[0].wait(0);
      shared.loads.producer_acquire(state);
      full.arrive_expect_tx(total);
      for_each_piece(step, state.index,
                     [&](void* to, const void* from, u32 bytes) { bulk_copy_streaming(to, from, bytes, full); });
    }
  }

  // The warps take turns by stage, and the cluster's blocks by token. Rows past the batch stay unwritten, which reaches
  // only their own columns of the mma.
  template <class Tokens> __device__ void copy_tokens(Tokens& tokens, int warp) {
    for (u32 step = warp; step < STAGES_PER_TILE; step += WARPS) {
      const u32 k = step * STAGE_K, bytes = stage_columns(k) * sizeof(In), count = args.tokens.count;
      Mbarrier& stored = shared.tokens_stored[step];
      stored.arrive_expect_tx(count * bytes);
#pragma unroll 1  // Unrolled, NVRTC 13.0 drops the high half of the first token's address.
      for (u32 token = block_rank_in_cluster(); token < count; token += CLUSTER)
        bulk_copy<CLUSTER>(&tokens.codes[token][k], &args.tokens.input.at(token, 0) + k, bytes, stored);
    }
  }

  __device__ void prepare_tokens(int warp) {
    if constexpr (COPIES_TOKENS) {
      if (elect_one_sync()) copy_tokens(shared.tokens, warp);
    } else {
      shared.tokens.store(TokenRow(args.tokens, args.eps, shared.sum_squares), args.rule);
      sync_mma_warps();
      if (TOKENS_FIRST && threadIdx.x == 0) shared.tokens_stored[0].arrive();
    }
    __syncwarp();
  }

  // A warp has the same columns of every tile. With KEEPS_TOKENS their tokens stay in its registers.
  __device__ void multiply(int warp) {
    wait_for_previous_kernel();
    prepare_tokens(warp);

    constexpr int KEPT = KEEPS_TOKENS ? STAGES_PER_TILE : 1;
    typename Operands::TokenFragments fragments[KEPT];
    const u32 offset = warp * WARP_K;
    Pipeline<STAGES>::State state;
    Pipeline<2>::State sum_state;
#pragma unroll 1
    for (u32 i = 0; i < tiles; ++i, sum_state.advance()) {
      typename Operands::Accumulators acc = {};
#pragma unroll KEPT
      for (u32 step = 0; step < STAGES_PER_TILE; ++step, state.advance()) {
        const u32 k = step * STAGE_K;
        const bool active = K % STAGE_K == 0 || k + offset < K;
        if (COPIES_TOKENS && i == 0) shared.tokens_stored[step].wait(0);
        if (active && (i == 0 || !KEEPS_TOKENS)) fragments[step % KEPT].load(shared.tokens, k + offset);
        shared.loads.consumer_wait(state);
        if (active) acc.multiply(shared.stages[state.index], fragments[step % KEPT], k, offset);
        shared.loads.empty[state.index].arrive();
      }
      shared.sums.producer_acquire(sum_state);
      acc.store(shared.partials[sum_state.index][warp]);
      shared.sums.full[sum_state.index].arrive();
    }
  }

  // A thread takes one of a tile's rows, for one token in each pass. The gate and up are rounded, as they are unfused.
  __device__ void run_epilogue() {
    constexpr int PER_PASS = EPILOGUE_THREADS / 16, PASSES = ceil_div(TOKENS, PER_PASS);
    const int first_token = (threadIdx.x - MMA_THREADS) / 16;
    const auto weight_row = [&](u32 i) { return 16 * weight_tile(i) + lane_id() % 16; };
#pragma unroll 1
    for (u32 i = first_token; i < tiles; i += PER_PASS) {
      args.weights.prefetch_output_scale(weight_row(i));
      if (args.bias.data) prefetch_l2(&args.bias.at(weight_row(i)));
    }
    wait_for_previous_kernel();
    Pipeline<2>::State state;
    float gates[PASSES];
#pragma unroll 1
    for (u32 i = 0; i < tiles; ++i, state.advance()) {
      const float scale = args.weights.output_scale(weight_row(i));
      const Bias bias = args.bias.data ? args.bias.at(weight_row(i)) : Bias{};
      shared.sums.consumer_wait(state);
      float sums[PASSES] = {};
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp)
          sums[pass] += shared.partials[state.index][warp][u32(PER_PASS * pass + first_token) % TOKENS][lane_id() % 16];
      shared.sums.empty[state.index].arrive();
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const int token = PER_PASS * pass + first_token;
        In y = from_float<In>(sums[pass] * shared.tokens.scale(token % TOKENS) * scale + to_float(bias));
        if (GATED && i % 2 == 0) {
          gates[pass] = to_float(y);
        } else if (token < args.tokens.count) {
          if (GATED) y = from_float<In>(Silu::apply(gates[pass], to_float(y)));
          args.out[token * args.n + weight_row(i - GATED)] = y;
        }
      }
    }
  }

  SharedStorage& shared;
  const GemvArguments<Operands>& args;
  const u32 out_tiles, first, tiles;
};

// The consumer warpgroups of flash_attention.cu, which multiply and take the softmax.
#pragma once
#include "attention/hopper/epilogue.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

// This holds the two GEMMs of a KV tile, and the waits for their operands.
class Consumer {
 protected:
  static constexpr int QK_STEPS = ceil_div(HEAD_DIM, 16);

  __device__ Consumer(SharedStorage& shared, const Arguments& args, int warp)
      : shared(shared), args(args), warp(warp) {}

  // wgmma reads through the async proxy, so what threads wrote needs a fence, which is slow. Where TMA loads the whole
  // tiles, threads can have written only a task's `outermost` ones.
  __device__ static void wait(const Pipeline<STAGES>& pipeline, KvState stage, bool outermost) {
    pipeline.consumer_wait(stage);
    if (BOX_ROWS == 0 || outermost) fence_proxy_async();
  }

  // The fence of the task's first keys covers its queries too.
  __device__ __forceinline__ void acquire_queries() {
    shared.query_pipeline.consumer_wait(query_state);
    if constexpr (QUERY_IN_REGISTERS) {
      auto& tile = shared.queries[query_state.index];
#pragma unroll
      for (int step = 0; step < QK_STEPS; ++step) {
        Pack<Out>(&to)[4] = queries[step].at;
        const u8* from = tile.vector_at(step / 4, 16 * warp + lane_id() % 16, step % 4 * 2 + lane_id() / 16);
        ldmatrix_x4<false>(to[0].bits, to[1].bits, to[2].bits, to[3].bits, from);
      }
      fence_operand(queries);
      shared.query_pipeline.empty[query_state.index].arrive();
    }
  }

  __device__ void release_queries() {
    if (!QUERY_IN_REGISTERS) shared.query_pipeline.consumer_release(query_state);
    query_state.advance();
  }

  __device__ void release_keys(KvState stage) {
    if (ANY_SLOT_SCALES)
      shared.key_pipeline.empty[stage.index].arrive();
    else
      shared.key_pipeline.consumer_release(stage);
  }

  __device__ auto query_operand(int step) const {
    if constexpr (QUERY_IN_REGISTERS)
      return queries[step];
    else
      return shared.queries[query_state.index].k_major(warp / 4 * 64, step);
  }

  __device__ __forceinline__ void start_qk(Scores& scores, KvState stage) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step) {
      const u64 keys = shared.kv[stage.index].k_major(0, step);
      WGMMA_QK(scores, query_operand(step), keys, u32(step > 0));
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void start_pv(Output& output, Probs& probs, KvState stage, int first_column = 0) {
    fence_operand(output), fence_operand(probs);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      WGMMA_PV(output, probs[step], shared.kv[stage.index].mn_major(FIRST_VALUE_COLUMN + first_column, step), 1u);
    wgmma_commit();
  }

  __device__ __forceinline__ void finish_pv(Output& output, Probs& probs, KvState stage) {
    wgmma_wait<0>();
    fence_operand(output), fence_operand(probs);
    if (LATENT)
      release_keys(stage);
    else
      shared.value_pipeline.consumer_release(stage);
  }

  __device__ __forceinline__ void multiply_values(Output& output, Probs& probs, int first_column, bool outermost) {
    wait(shared.pipeline_of_values(), state, outermost);
    start_pv(output, probs, state, first_column);
    finish_pv(output, probs, state);
    state.advance();
  }

  // The keys' stage also holds the scales, so with those it is released after the softmax.
  __device__ __forceinline__ void take_softmax(OnlineSoftmax& softmax, Scores& scores) {
    fence_operand(scores);
    if (!LATENT && !ANY_SLOT_SCALES) release_keys(state);
    softmax.update(scores, shared.scales[state.index]);
    fence_operand(scores);
    if (!LATENT && ANY_SLOT_SCALES) release_keys(state);
  }

  // The shuffle tells the compiler that the count is uniform.
  __device__ static int kv_tiles_of(const Task& task) { return __shfl_sync(FULL_MASK, task.kv_tiles(), 0); }

  SharedStorage& shared;
  const Arguments& args;
  int warp;
  KvState state;
  Pipeline<QUERY_STAGES>::State query_state;
  Fragment<Out> queries[QUERY_IN_REGISTERS ? QK_STEPS : 1];
};

// Each of these warpgroups has 64 rows, as in FlashAttention-3. The softmax of one KV tile overlaps the P V product of
// the tile before it. The warpgroups also take turns to start their wgmmas (ping-pong), so that one's softmax overlaps
// the other's products.
class RowConsumer : Consumer {
 public:
  __device__ RowConsumer(SharedStorage& shared, const Arguments& args, int warp) : Consumer(shared, args, warp) {
    if (warp / 4 == CONSUMERS - 1) pass_turn();
  }

  __device__ __forceinline__ void run(const Task& task) {
    OnlineSoftmax softmax(args, task, warp);
    Output output = {};
    Scores scores;
    Probs probs;
    acquire_queries();
    wait(shared.key_pipeline, state, true);
    await_turn();
    start_qk(scores, state);
    pass_turn();
    wgmma_wait<0>();
    take_softmax(softmax, scores);
    to_fragments(scores, probs);
#pragma unroll 1
    for (int tile = 1, last = kv_tiles_of(task) - 1; tile <= last; ++tile) {
      const KvState previous = state;
      state.advance();
      wait(shared.key_pipeline, state, tile == last);
      await_turn();
      start_qk(scores, state);
      wait(shared.value_pipeline, previous, tile == 1);
      start_pv(output, probs, previous);
      pass_turn();
      wgmma_wait<1>();
      take_softmax(softmax, scores);
      finish_pv(output, probs, previous);
      to_fragments(scores, probs);
      if (softmax.rescales) scale_rows(output, softmax.corrections);
    }
    release_queries();
    wait(shared.value_pipeline, state, true);
    start_pv(output, probs, state);
    const float2 factors = finish_rows(args, task, softmax, warp);
    finish_pv(output, probs, state);
    state.advance();
    store_output(args.results, task, output, factors, warp, 0);
  }

 private:
  __device__ void await_turn() const { named_barrier_sync<256>(1 + warp / 4); }

  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (warp / 4 + 1) % CONSUMERS) : "memory");
  }
};

// Wide heads' outputs do not fit one warpgroup's registers. The first warpgroup computes the probabilities, and hands
// them to the second. Each then multiplies them by half of the values' columns. Only two stages fit in shared memory,
// so a warpgroup holds one at a time, while the other is loading.
class WideConsumer : Consumer {
 public:
  __device__ WideConsumer(SharedStorage& shared, const Arguments& args, int warp) : Consumer(shared, args, warp) {}

  __device__ __forceinline__ void run_first_half(const Task& task) {
    OnlineSoftmax softmax(args, task, warp);
    Output output = {};
    Scores scores;
    Probs probs;
    acquire_queries();
#pragma unroll 1
    for (int tile = 0, last = kv_tiles_of(task) - 1; tile <= last; ++tile) {
      wait(shared.key_pipeline, state, tile == 0 || tile == last);
      start_qk(scores, state);
      wgmma_wait<0>();
      if (tile == last) release_queries();
      take_softmax(softmax, scores);
      to_fragments(scores, probs);
      send(probs, softmax.corrections);
      if (softmax.rescales) scale_rows(output, softmax.corrections);
      multiply_values(output, probs, 0, tile == 0 || tile == last);
    }
    const float2 factors = finish_rows(args, task, softmax, warp);
    send(probs, factors);
    store_output(args.results, task, output, factors, warp, 0);
  }

  __device__ __forceinline__ void run_second_half(const Task& task) {
    Output output = {};
    Probs probs;
#pragma unroll 1
    for (int tile = 0, last = kv_tiles_of(task) - 1; tile <= last; ++tile) {
      const float2 corrections = receive(probs);
      if (__any_sync(FULL_MASK, corrections.x != 1 || corrections.y != 1)) scale_rows(output, corrections);
      multiply_values(output, probs, OUT_COLUMNS, tile == 0 || tile == last);
    }
    store_output(args.results, task, output, receive(probs), warp, OUT_COLUMNS);
  }

 private:
  __device__ __forceinline__ void send(const Probs& probs, float2 factors) {
    shared.handoff_pipeline.producer_acquire(handoff_state);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const Pack<Out>(&from)[4] = probs[step].at;
      shared.handoff.probs[step][threadIdx.x % 128] = {from[0].bits, from[1].bits, from[2].bits, from[3].bits};
    }
    shared.handoff.factors[threadIdx.x % 128] = factors;
    shared.handoff_pipeline.full->arrive();
    handoff_state.advance();
  }

  __device__ __forceinline__ float2 receive(Probs& probs) {
    shared.handoff_pipeline.consumer_wait(handoff_state);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const uint4 from = shared.handoff.probs[step][threadIdx.x % 128];
      probs[step] = {{{from.x}, {from.y}, {from.z}, {from.w}}};
    }
    const float2 factors = shared.handoff.factors[threadIdx.x % 128];
    shared.handoff_pipeline.empty->arrive();
    handoff_state.advance();
    return factors;
  }

  Pipeline<1>::State handoff_state;
};

// The arguments of flash_attention.cu, which mirror infiniops/ops/attention_prefill.py, and its shared memory.
#pragma once
#include "attention/hopper/operand_tile.cuh"
#include "attention/hopper/results.cuh"
#include "gemm/hopper/pipeline.cuh"

// KEY_SCALES and VALUE_SCALES are each one of these.
constexpr int NO_SCALES = 0, HEAD_SCALES = 1, SLOT_SCALES = 2;
constexpr bool ANY_SLOT_SCALES = KEY_SCALES == SLOT_SCALES || VALUE_SCALES == SLOT_SCALES;

// Each consumer warpgroup has 64 rows of the query tile. For WIDE heads, two have the same rows and half the columns.
constexpr int PRODUCER_THREADS = 128, THREADS = PRODUCER_THREADS + 128 * CONSUMERS;
constexpr int SOFTMAX_WARPS = ROWS / 16, KEY_WIDTH = 64 * ceil_div(HEAD_DIM, 64);

// A KV tile has the keys' columns and then the values'. In a LATENT cache, the values are the keys' first columns.
constexpr int VALUE_WIDTH = (WIDE ? 2 : 1) * OUT_COLUMNS, FIRST_VALUE_COLUMN = LATENT ? 0 : KEY_WIDTH;
using KvTile = OperandTile<KEYS, maximum(KEY_WIDTH, FIRST_VALUE_COLUMN + VALUE_WIDTH)>;
using KvState = Pipeline<STAGES>::State;

struct Arguments {
  Schedule schedule;
  Results results;
  View<const Query, 4> query;  // Its second index counts all the query tokens, not those of one sequence.
  View<const Cached, 4> keys, values;
  View<const KeyScale, 3> key_scales;
  View<const ValueScale, 3> value_scales;
  View<const Page, 2> block_table;
  View<const Slope, 1> slopes;
  i64 pages, window;
  i64 head_group;  // The blocks work on this many KV heads at a time, so that their keys stay in L2.
  double scale, softcap, v_factor;
};

// This is a block's piece of work for one KV head. A tile of no rows ends the kernel.
struct Task : Work {
  int kv_head;

  __device__ int first_tile_key() const { return u32(first_key) / KEYS * KEYS; }
  // Work without keys still has one KV tile, all masked, so that no loop is empty.
  __device__ int kv_tiles() const { return maximum<int>(ceil_div<u32>(end_key - first_tile_key(), KEYS), 1); }
};

struct SlotScales {
  float keys[ANY_SLOT_SCALES ? KEYS : 2], values[ANY_SLOT_SCALES ? KEYS : 2];
};

// For WIDE heads, each thread of the first consumer hands these to the same thread of the second.
struct Handoff {
  uint4 probs[WIDE ? KEYS / 16 : 1][WIDE ? 128 : 1];
  float2 factors[WIDE ? 128 : 1];
};

// The launcher computes its size.
struct SharedStorage {
  OperandTile<ROWS, KEY_WIDTH> queries[QUERY_STAGES];
  KvTile kv[STAGES];
  Handoff handoff;
  SlotScales scales[STAGES];
  Task tasks[2];
  Pipeline<2> task_pipeline;
  Pipeline<QUERY_STAGES> query_pipeline;
  Pipeline<STAGES> key_pipeline, value_pipeline;
  Pipeline<1> handoff_pipeline;

  // One warp calls this. A producer thread arrives a second time on the keys' barrier when it has stored the scales.
  // Where lanes read a stage themselves, and not only through wgmma, each of them releases it.
  __device__ void init() {
    constexpr int KEY_WARPS = LATENT ? 4 * CONSUMERS : SOFTMAX_WARPS;
    task_pipeline.init(1, THREADS);
    query_pipeline.init(PRODUCER_THREADS, SOFTMAX_WARPS * (QUERY_IN_REGISTERS ? 32 : 1));
    key_pipeline.init(PRODUCER_THREADS * (1 + ANY_SLOT_SCALES), KEY_WARPS * (ANY_SLOT_SCALES ? 32 : 1));
    value_pipeline.init(PRODUCER_THREADS, 4 * CONSUMERS);
    handoff_pipeline.init(128, 128);
  }

  // A latent cache's values arrive with its keys.
  __device__ Pipeline<STAGES>& pipeline_of_values() { return LATENT ? key_pipeline : value_pipeline; }
};

// Calls `run(task)` for each task of this block, in every thread. Before each, the producer's `claim` fetches it.
template <class Claim, class Run>
__device__ __forceinline__ void for_each_task(SharedStorage& shared, Claim claim, Run run) {
  for (Pipeline<2>::State state;; state.advance()) {
    claim(state);
    shared.task_pipeline.consumer_wait(state);
    const Task& task = shared.tasks[state.index];
    if (__shfl_sync(FULL_MASK, task.tile.rows, 0) == 0) return;
    run(task);
    shared.task_pipeline.empty[state.index].arrive();
  }
}

// The mainloops of expert_gemm.cu in this folder, one for mixed-input weights and one for 8-bit ones. Each has a Stage,
// a Producer that loads a stage's weights and scales, and a Consumer.
//
// Consumer warp w has rows 16 w to 16 w + 15 of each half of the tile, by its first N tokens. So where the halves are
// gate and up rows, a thread holds both inputs of each of its gated values.
#pragma once
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/tma_tile.cuh"
#include "gemm/hopper/tma_weights.cuh"
#include "moe/expert_tile.cuh"
#include "moe/gather_loader.cuh"
#include "ptx/wgmma.cuh"

// A wgmma reads the tokens in boxes of 128 bytes a row.
constexpr int BOX_K = 128 / sizeof(In), STAGE_K = BOX_K * DEPTH;
constexpr int PRODUCER_THREADS = 128, CONSUMER_WARPS = HALF / 16;

using TokenLoader = GatherLoader<In, TOKENS, BOX_K, PRODUCER_THREADS>;
template <int N> using Accumulators = float[2][N / 2];
using PipelineState = Pipeline<STAGES>::State;

// The weights are dequantized in registers and rounded to the tokens' type. The fragments are double-buffered: STEPS of
// them are dequantized while the previous STEPS are multiplied.
template <class Format> struct MixedInputWeights {
  using Views = WeightViews<Format>;
  using Normalizer = RowNormalizer<Format, In>;
  static constexpr float OUTPUT_FACTOR = Format::OUTPUT_FACTOR;
  static constexpr int STEPS = CONSUMER_WARPS * BLOCKS_PER_SM > 8 ? 2 : 4;  // More warps have fewer registers each.

  struct alignas(1024) Stage {
    TokenLoader::SmemTile tokens[DEPTH];
    TmaWeights<Format, CONSUMER_WARPS, STAGE_K> halves[2];
  };

  struct Producer {
    int first_tiles[2];

    __device__ Producer(const ExpertGemm& gemm, const ExpertTile& tile)
        : first_tiles{int(tile.stacked_output(gemm, 0) / 16), int(tile.stacked_output(gemm, HALF) / 16)} {}

    __device__ void load_scales(Stage&, int) const {}

    __device__ void load_weights(Stage& stage, WeightMaps maps, Mbarrier& full, int k) const {
      full.arrive_expect_tx(2 * stage.halves->BYTES);
#pragma unroll
      for (int half = 0; half < 2; ++half) stage.halves[half].load(maps, full, first_tiles[half], k);
    }
  };

  struct Consumer {
    int warp;
    Normalizer normalizers[2];

    __device__ Consumer(const ExpertGemm& gemm, const Views& views, const ExpertTile& tile, int warp)
        : warp(warp), normalizers{{views, tile.stacked_output(gemm, 16 * warp) / 16},
                                  {views, tile.stacked_output(gemm, HALF + 16 * warp) / 16}} {}

    __device__ float factor(int half, int lower) const { return normalizers[half].factor(lower); }

    template <int N>
    __device__ __forceinline__ void mainloop(Accumulators<N>& acc, const Stage* stages, Pipeline<STAGES>& pipeline,
                                             PipelineState& state, int k) const {
      Fragment<In> weights[2][STEPS] = {};
      fence_operand(acc[0]), fence_operand(acc[1]);
#pragma unroll 1
      for (int start = 0; start < k; start += STAGE_K, state.advance()) {
        pipeline.consumer_wait(state);
        fence_proxy_async();  // cp.async wrote the tokens, and wgmma reads them through the async proxy.
        const Stage& stage = stages[state.index];
        Batch batch, next = read(stage, start, 0);
#pragma unroll
        for (int step = 0; step < 8 * DEPTH; step += STEPS) {
          const int index = step / 4, first = step % 4, buffer = step / STEPS % 2;
          if (first == 0) batch = next;
          if (first == 0 && index + 1 < 2 * DEPTH) next = read(stage, start, index + 1);
#pragma unroll
          for (int i = 0; i < STEPS; ++i)
            weights[buffer][i] = Format::template dequantize<In>(batch.codes, first + i, batch.groups[first + i]);
          fence_operand(weights[buffer]);
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < STEPS; ++i)
            wgmma(acc[index % 2], weights[buffer][i], SmemDescriptor(&stage.tokens[index / 2]), first + i, true);
          wgmma_commit();
          if (step + STEPS < 8 * DEPTH) wgmma_wait<1>(), fence_operand(weights[1 - buffer]);
        }
        // Another warpgroup multiplies during this wait. If a wgmma were in flight from one stage to the next, ptxas
        // would keep the registers of every width at once, run out of them, and serialize the wgmmas.
        wgmma_wait<0>();
        fence_operand(acc[0]), fence_operand(acc[1]), fence_operand(weights[0]), fence_operand(weights[1]);
        pipeline.consumer_release(state);
      }
    }

   private:
    // These are one half's weights for one box of the tokens. They are read a batch ahead, which hides the latency.
    struct Batch {
      Codes codes;
      GroupScales<Format> groups[4];
    };

    __device__ Batch read(const Stage& stage, int stage_start, int index) const {
      const auto& weights = stage.halves[index % 2];
      const int offset = index / 2 * 64;
      Batch batch{weights.template codes<In>(warp, offset)};
#pragma unroll
      for (int step = 0; step < 4; ++step)
        batch.groups[step] = normalizers[index % 2].normalize(weights.group(warp, stage_start, offset + 16 * step));
      return batch;
    }
  };
};

// Both operands stay in shared memory. Each stage's 128 columns are summed on their own and then promoted to float32,
// which is where BLOCK_SCALES apply. One warpgroup multiplies while the other promotes.
template <class Code> struct EightBitWeights {
  using Views = View<const Code, 2>;
  static constexpr float OUTPUT_FACTOR = 1;

  struct alignas(1024) Stage {
    TokenLoader::SmemTile tokens[1];
    TmaTile<HALF, 1> halves[2];
    float token_scales[TOKENS], weight_scales[2][CONSUMER_WARPS];
  };

  // Thread i copies the block scale of token i, and that of the tile's i-th 16 rows.
  struct Producer {
    int expert, first_outputs[2];
    const float *token_scales = nullptr, *weight_scales = nullptr;

    __device__ Producer(const ExpertGemm& gemm, const ExpertTile& tile)
        : expert(tile.expert), first_outputs{tile.output(gemm, 0), tile.output(gemm, HALF)} {
      static_assert(DEPTH == 1 && TOKENS <= PRODUCER_THREADS && sizeof(Code) == 1);
      if (BLOCK_SCALES && threadIdx.x < tile.rows)
        token_scales = &gemm.token_scales.at(gemm.source(tile.first_row + threadIdx.x), 0);
      if (BLOCK_SCALES && threadIdx.x < 2 * CONSUMER_WARPS)
        weight_scales = &gemm.weight_scales.at(expert, tile.output(gemm, 16 * threadIdx.x) / 128, 0);
    }

    __device__ void load_scales(Stage& stage, int k) const {
      if (token_scales) cp_async<4>(stage.token_scales + threadIdx.x, token_scales + k / 128, true);
      if (weight_scales) cp_async<4>(*stage.weight_scales + threadIdx.x, weight_scales + k / 128, true);
    }

    __device__ void load_weights(Stage& stage, WeightMaps maps, Mbarrier& full, int k) const {
      full.arrive_expect_tx(sizeof(stage.halves));
#pragma unroll
      for (int half = 0; half < 2; ++half) stage.halves[half].load(maps.codes, full, expert, first_outputs[half], k);
    }
  };

  struct Consumer {
    int warp;

    __device__ Consumer(const ExpertGemm&, const Views&, const ExpertTile&, int warp) : warp(warp) {}

    __device__ float factor(int, int) const { return 1; }

    template <int N>
    __device__ __forceinline__ void mainloop(Accumulators<N>& acc, const Stage* stages, Pipeline<STAGES>& pipeline,
                                             PipelineState& state, int k) const {
      MmaAccumulator partial[N / 2] = {};
#pragma unroll 1
      for (int start = 0; start < k; start += STAGE_K, state.advance()) {
        pipeline.consumer_wait(state);
        fence_proxy_async();  // cp.async wrote the tokens, and wgmma reads them through the async proxy.
        const Stage& stage = stages[state.index];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          fence_operand(partial);
          wgmma_fence();
          wgmma(partial, SmemDescriptor(stage.halves[half].bytes[warp / 4 * 64]), SmemDescriptor(stage.tokens), false);
          wgmma_commit();
          wgmma_wait<0>();
          fence_operand(partial);
          promote<N>(acc[half], partial, stage, half);
        }
        __syncwarp();
        pipeline.consumer_release(state);
      }
    }

   private:
    template <int N>
    __device__ void promote(float* acc, const MmaAccumulator* partial, const Stage& stage, int half) const {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float* scales = stage.token_scales + i / 4 * 8 + 2 * lane_in_quad();
        const float2 two = BLOCK_SCALES ? *reinterpret_cast<const float2*>(scales) : float2{1, 1};
        acc[i] += partial[i] * ((i % 2 ? two.y : two.x) * (BLOCK_SCALES ? stage.weight_scales[half][warp] : 1));
      }
    }
  };
};

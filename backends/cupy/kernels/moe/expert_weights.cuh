// The weights of expert_gemm.cu, which load a stage and multiply it by the tokens: mixed-input ones, and 8-bit ones.
#pragma once
#include "gemm/warp_mma_8bit.cuh"
#include "gemm/warp_mma_mixed_input.cuh"
#include "gemm/weight_loaders.cuh"
#include "moe/expert_tile.cuh"
#include "moe/gather_loader.cuh"

using TokenLoader = GatherLoader<In, TOKENS, STAGE_K, THREADS>;

// This loads a tile's one or two runs of rows, each with a `Loader`.
template <class Loader, class RunStage> struct WeightRuns {
  struct Stage {
    RunStage runs[GATED ? 2 : 1];
  };

  Loader first, second;

  // `loader_of(first_row, rows)` makes a Loader. It counts the rows of all experts.
  template <class LoaderOf>
  __device__ WeightRuns(const ExpertGemm& gemm, const ExpertTile& tile, LoaderOf loader_of)
      : first(loader_of(tile.stacked_output(gemm, 0), rows(gemm, tile))),
        second(GATED ? loader_of(tile.stacked_output(gemm, HALF), rows(gemm, tile)) : first) {}

  __device__ void load(Stage& stage, int k) const {
    first.load(stage.runs[0], k);
    if constexpr (GATED) second.load(stage.runs[1], k);
  }

 private:
  __device__ static int rows(const ExpertGemm& gemm, const ExpertTile& tile) {
    return minimum(gemm.result_width() - tile.first_column + UP_SHIFT, RUN_ROWS);
  }
};

template <class Format> using FormatLoader =
    Select<PREPACKED, FragmentWeights<Format, In, RUN_ROWS, STAGE_K, THREADS>,
           PlainWeights<Format, In, RUN_ROWS, STAGE_K, THREADS, WEIGHT_COPY_BYTES>>;

// These are weights of any format in gemm/formats, with floating-point tokens, or with int8 ones for W4A8.
template <class Format>
struct MixedInputWeights : WeightRuns<FormatLoader<Format>, typename FormatLoader<Format>::Stage> {
  using Views = WeightViews<Format>;
  using Loader = FormatLoader<Format>;
  using Runs = WeightRuns<Loader, typename Loader::Stage>;
  using typename Runs::Stage;
  static constexpr float OUTPUT_FACTOR = Format::OUTPUT_FACTOR;

  __device__ MixedInputWeights(const ExpertGemm& gemm, const Views& views, const ExpertTile& tile)
      : Runs(gemm, tile, [&](i64 first_row, int rows) { return Loader(views, first_row, rows, gemm.k); }) {}

  __device__ void multiply(WarpAcc<float>& acc, const Stage& stage, const TokenLoader::SmemTile& tokens,
                           int stage_start, int offset) const {
    warp_mma_mixed_input<Format>(acc, *this, stage, tokens, stage_start, offset);
  }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    return this->first.codes(stage.runs[run_of(tile)], tile % RUN_TILES, offset);
  }

  __device__ GroupScales<Format> group(const Stage& stage, int tile, u32 stage_start, int offset) const {
    Loader loader = this->first;
    if (run_of(tile)) loader = this->second;
    return loader.group(stage.runs[run_of(tile)], tile % RUN_TILES, stage_start, offset);
  }

 private:
  static constexpr u32 RUN_TILES = RUN_ROWS / 16;
  __device__ static u32 run_of(u32 tile) { return GATED ? tile / RUN_TILES : 0; }
};

template <class Code> using CodeLoader = TileLoader<Code, RUN_ROWS, STAGE_K, WEIGHT_COPY_BYTES, THREADS>;

// These are int8 or fp8 weights, with tokens of the same type. A warp's 128 columns are summed on their own and then
// promoted to float32, which is where BLOCK_SCALES apply.
template <class Code> struct EightBitWeights : WeightRuns<CodeLoader<Code>, typename CodeLoader<Code>::SmemTile> {
  using Views = View<const Code, 2>;
  using Runs = WeightRuns<CodeLoader<Code>, typename CodeLoader<Code>::SmemTile>;
  using typename Runs::Stage;
  static constexpr float OUTPUT_FACTOR = 1;

  const float *row_scales[ROW_TILES], *token_scales[TOKEN_TILES][2];

  __device__ EightBitWeights(const ExpertGemm& gemm, const Views& codes, const ExpertTile& tile)
      : Runs(gemm, tile, [&](i64 first_row, int rows) { return CodeLoader<Code>(codes, first_row, rows, gemm.k); }) {
#pragma unroll
    for (int i = 0; i < ROW_TILES * BLOCK_SCALES; ++i)
      row_scales[i] = &gemm.weight_scales.at(tile.expert, tile.output(gemm, 16 * row_tile(i)) / 128, 0);
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES * BLOCK_SCALES; ++i) {
      const int row = tile.first_row + minimum(token_of(i / 2, i), tile.rows - 1);
      token_scales[i / 2][i % 2] = &gemm.token_scales.at(gemm.source(row), 0);
    }
  }

  __device__ void multiply(WarpAcc<float>& acc, const Stage& stage, const TokenLoader::SmemTile& tokens,
                           int stage_start, int offset) const {
    static_assert(WARP_K == 128, "a warp's columns must be one block of the scales");
    const int block = (stage_start + offset) / 128;
    // The runs lie one after the other, and so read as one tile.
    const auto& weights = reinterpret_cast<const Tile<Code, OUTPUTS, STAGE_K, WEIGHT_COPY_BYTES>&>(stage);
    WarpAcc<MmaAccumulator> partial = {};
    warp_mma_8bit(partial, weights, offset, tokens, offset, [](int, Fragment<Code>) {});
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
        for (int e = 0; e < 4; ++e)
          acc[i][j][e] += BLOCK_SCALES ? partial[i][j][e] * token_scales[j][e % 2][block] * row_scales[i][block]
                                       : partial[i][j][e];
  }
};

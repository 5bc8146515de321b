// The GEMV (gemv.cuh) for row-major weights of the type `Code`. They are either of the tokens' own type, or int8 or fp8
// with a scale for each output.
#include "gemv/token_codes.cuh"

constexpr bool QUANTIZES = sizeof(Code) == 1;

struct RowMajorOperands {
  using Tokens = TokenCodes<Code>;
  using TokenFragments = TokenOperands<Code>;

  struct alignas(128) Stage {
    Code rows[16][STAGE_K + PADDING<Code>];
  };

  View<const Code, 2> codes;
  View<const float, 1> scales;

  template <class Visit> __device__ void for_each_piece(Stage& stage, u32 tile, u32 k, Visit visit) const {
    const Code* from = &codes.at(16 * tile, 0) + k;
#pragma unroll
    for (int row = 0; row < 16; ++row, from += codes.stride[0])
      visit(stage.rows[row], from, stage_columns(k) * u32(sizeof(Code)));
  }

  __device__ void prefetch_output_scale(u32 output) const {
    if (QUANTIZES) prefetch_l2(&scales.at(output));
  }
  __device__ float output_scale(u32 output) const { return QUANTIZES ? scales.at(output) : 1; }

  struct Accumulators : TokenSums<MmaAccumulator> {
    __device__ void multiply(const Stage& stage, const TokenFragments& tokens, u32, u32 offset) {
      const Code* row = stage.rows[lane_id() % 16] + offset;
#pragma unroll
      for (int step = 0; step < tokens.STEPS; ++step)
        tokens.multiply(sums, load_fragment(row, lane_id() / 16 * 16 + 32 * step), step);
    }
  };
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    row_major_gemv(const __grid_constant__ GemvArguments<RowMajorOperands> args) {
  Gemv<RowMajorOperands>(args).run();
}

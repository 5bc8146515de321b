// The GEMV (gemv.cuh) for weights of any `Format` (formats/format.cuh), which are decoded in registers to the tokens'
// type. Nothing is rounded: where that type cannot hold code times scale, the scale multiplies the partial sums.
#include "gemm/formats/promotion.cuh"
#include "gemv/fragment_operands.cuh"
#include "gemv/token_codes.cuh"

template <class Format> struct MixedInputOperands : FragmentOperands<Format> {
  using Stage = typename FragmentOperands<Format>::Stage;
  using Tokens = TokenCodes<In>;
  using TokenFragments = TokenOperands<In>;

  struct Accumulators : TokenSums<float> {
    __device__ void multiply(const Stage& stage, const TokenFragments& tokens, u32 stage_start, u32 offset) {
      constexpr int PROMOTION_K = Format::template PROMOTION_K<In>;
      float partial[TOKEN_TILES][4] = {};
      Codes codes;
      GroupScales<Format> group;
#pragma unroll
      for (int k = 0; k < WARP_K; k += 16) {
        if (k % 64 == 0) codes = stage.template codes<In>(0, offset + k);
        if (k % K_PER_SCALE == 0) group = stage.group(0, stage_start, offset + k);
        const int step = k / 16 % 4;
        if constexpr (PROMOTION_K > 0) {
          tokens.multiply(partial, Format::template decode<In>(codes, step, group), k / 16);
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; ++j)
            if ((k + 16) % PROMOTION_K == 0) promote<In>(sums[j], partial[j], group, step);
        } else {
          tokens.multiply(sums, Format::template dequantize<In>(codes, step, group), k / 16);
        }
      }
    }
  };
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mixed_input_gemv(const __grid_constant__ GemvArguments<MixedInputOperands<Format>> args) {
  Gemv<MixedInputOperands<Format>>(args).run();
}

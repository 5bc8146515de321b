// The GEMV (gemv.cuh) for `mxfp4` and `nvfp4` weights and one or two bf16 tokens.
//
// Multiplying each code by its scale would take as many instructions as decoding it. So the tensor cores get the bare
// codes, and a block-diagonal B keeps the sums of the four steps in 64 columns apart: column 2 s + t of the mma is
// token t at step s, and zeros at the other steps. Lane s of a quad then has the sums of step s, and scales only those.
//
// Bare codes read as bf16 numbers 2^126 times too small (fp4.cuh). So that their products do not underflow, each 256
// columns of a token are multiplied by the power of two that takes their amax to 2^115.
#include "gemv/fragment_operands.cuh"
#include "gemv/token_codes.cuh"

static_assert(TOKENS <= 2 && !IS_FP16<In> && 256 % WARP_K == 0);

struct ScaledTokens {
  static constexpr int EXPONENT = 115;  // With it, no finite scale makes a warp's sum overflow.
  alignas(16) In codes[TOKENS][K + PADDING<In>];
  Columns zeros[WARP_K / 8];
  float units[ceil_div(K, 256)][TOKENS];

  __device__ float scale(int) const { return (1 << (126 - EXPONENT)) / Format::OUTPUT_FACTOR; }

  __device__ void store(const TokenRow& row, const ScaleRule&) {
    if (threadIdx.x < WARP_K / 8) zeros[threadIdx.x] = {};
#pragma unroll
    for (int v = 0; v < row.VECTORS; ++v) {
      const u32 exponent = clamp<u32>(warp_reduce_max<32>(row.at[v].amax()) >> 23, 1, 253);
      const Pack<BFloat> to_one = {both_halves((254 - exponent) << 7)};
      Columns x = row.at[v];
#pragma unroll
      for (u32& two : x.words) two = (Pack<BFloat>{two} * to_one * power_of_two<BFloat>(EXPONENT)).bits;
      if (!row.inside(v)) continue;
      *reinterpret_cast<Columns*>(&codes[row.token()][row.column(v)]) = x;
      if (lane_id() == 0) units[row.column(v) / 256][row.token()] = __uint_as_float(exponent << 23);
    }
  }
};

// These return the scales of a lane's two rows, at the step that it holds the sums of.

__device__ inline float2 own_scales(const Mxfp4Format::Group& group) {
  const u32 pair = Mxfp4Format::scales(group, lane_in_quad()).bits;
  return {unpack<BFloat>(pair, 0), unpack<BFloat>(pair, 1)};
}

__device__ inline float2 own_scales(const Nvfp4Format::Group& group) {
  const u32 pair = to_half2(Nvfp4Format::own_scales(group), 0).bits;
  return {unpack<Half>(pair, 0), unpack<Half>(pair, 1)};
}

struct Fp4Operands : FragmentOperands<Format> {
  using Tokens = ScaledTokens;

  struct TokenFragments {
    Fragment<In> b[WARP_K / 32];
    float units[TOKENS];

    // A lane points ldmatrix at column `lane_id % 8` of an mma, in the first or the second of a fragment's two steps.
    __device__ void load(const ScaledTokens& tokens, u32 k) {
#pragma unroll
      for (int i = 0; i < WARP_K / 32; ++i) {
        const bool on_diagonal = lane_id() % 8 / 2 == i % 2 * 2 + lane_id() / 16;
        const In* row = on_diagonal ? tokens.codes[lane_id() % TOKENS] + k : reinterpret_cast<const In*>(tokens.zeros);
        b[i] = load_fragment(row, lane_id() / 8 * 16 + 64 * i);
      }
#pragma unroll
      for (int t = 0; t < TOKENS; ++t) units[t] = tokens.units[k / 256][t];
    }
  };

  struct Accumulators {
    float upper[TOKENS], lower[TOKENS];  // These are rows `quad_id` and `quad_id + 8`.

    __device__ void multiply(const Stage& stage, const TokenFragments& tokens, u32 stage_start, u32 offset) {
      float scaled[4] = {};
#pragma unroll
      for (int k = 0; k < WARP_K; k += 64) {
        const Codes codes = stage.codes<In>(0, offset + k);
        float sums[4] = {};
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const Pack<In>* b = tokens.b[k / 32 + step / 2].at + step % 2 * 2;
          mma(sums, make_fragment<In>([&](int i) { return Pack<In>{codes.at[step][i]}; }), b[0], b[1]);
        }
        const float2 scales = own_scales(stage.group(0, stage_start, offset + k));
#pragma unroll
        for (int e = 0; e < 4; ++e) scaled[e] += sums[e] * (e < 2 ? scales.x : scales.y);
      }
#pragma unroll
      for (int t = 0; t < TOKENS; ++t)
        upper[t] += scaled[t] * tokens.units[t], lower[t] += scaled[2 + t] * tokens.units[t];
    }

    __device__ void store(float (&to)[TOKENS][16]) const {
      const bool odd = lane_id() % 2;
#pragma unroll
      for (int t = 0; t < TOKENS; ++t) {
        const float sum = (odd ? lower[t] : upper[t]) + __shfl_xor_sync(FULL_MASK, odd ? upper[t] : lower[t], 1);
        const float total = sum + __shfl_xor_sync(FULL_MASK, sum, 2);
        if (lane_in_quad() < 2) to[t][quad_id() + 8 * odd] = total;
      }
    }
  };
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fp4_gemv(const __grid_constant__ GemvArguments<Fp4Operands> args) {
  Gemv<Fp4Operands>(args).run();
}

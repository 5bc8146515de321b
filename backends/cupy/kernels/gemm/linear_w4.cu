// The product of floating-point or int8 tokens and 4-bit weights.
//
// The tensor cores see code - zero, a small integer that every format holds exactly. A group's scale multiplies the
// sums afterwards, so no weight is ever rounded.
#include "gemm/w4_layouts.cuh"
#include "gemm/w4_tokens.cuh"

struct Arguments {
  TokenViews tokens;
  WeightViews weights;
  Result result;
};

constexpr bool INTEGER = sizeof(In) == 1;

struct FourBitOperands {
  using Sum = float;
  struct Stage {
    Weights::Stage weights;
    TokenSource::Stage tokens;
  };

  TokenSource tokens;
  Weights weights;
  const float* token_scales;

  __device__ void prefetch(int k) const { weights.prefetch(k), tokens.prefetch(k); }

  __device__ void fill(Stage& stage, int k) const {
    weights.fill(stage.weights, k);
    tokens.fill(stage.tokens, k);
  }

  __device__ void multiply(WarpSums<float>& sums, Stage& stage, int stage_start, int offset) const {
    const TokenFeed::Target& tile = tokens.tile(stage.tokens, stage_start, offset);
    WarpSums<Partial> unscaled = {};
    Fragment<In> b[TOKEN_TILES];
    Codes codes[ROW_TILES];
    Group groups[ROW_TILES];
#pragma unroll
    for (int k = 0; k < WARP_K; k += 16) {
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
        if (k % (INTEGER ? 64 : 32) == 0) b[j] = tile.b_fragments(8 * j, offset + k);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i) {
        if (k % 64 == 0) codes[i] = weights.codes(stage.weights, row_tile(i), offset + k);
        if (k % SPAN == 0) groups[i] = weights.group(stage.weights, row_tile(i), stage_start, offset + k);
        Fragment<In> a;
#pragma unroll
        for (int m = 0; m < 4; ++m) a.at[m] = subtract_zero<In>(codes[i].at[k / 16 % 4][m], groups[i].zero[m % 2]);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
          multiply_step(unscaled[i][j], a, b[j], k / 16);
          if ((k + 16) % SPAN == 0) move_scaled(sums[i][j], unscaled[i][j], groups[i]);
        }
      }
    }
  }

  template <class T> __device__ static void multiply_step(Partial (&sums)[4], Fragment<T> a, Fragment<T> b, int i) {
    if constexpr (sizeof(T) == 1)
      mma(sums, a.at[0], a.at[1], b.at[i % 4]);
    else
      mma(sums, a, b.at[i % 2 * 2], b.at[i % 2 * 2 + 1]);
  }

  __device__ static void move_scaled(float (&sums)[4], Partial (&unscaled)[4], const Group& group) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      sums[e] += unscaled[e] * group.scale[e / 2];
      unscaled[e] = 0;
    }
  }

  __device__ float token_scale(i64 token) const { return INTEGER ? token_scales[token] : 1; }
  __device__ float output_scale(i64) const { return 1; }
};

// The next kernel's blocks arrive while these still run. With room for fewer, they settle unevenly on the SMs.
constexpr int RESIDENT_BLOCKS = ROW_TILES == 1 && TOKENS <= 4 ? 1024 / THREADS : 0;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) linear_w4(const Arguments args) {
  struct Shared {
    Workspace<FourBitOperands> workspace;
    TokenSource::Resident resident;
  };
  const Share share(args.result);
  const TokenSource tokens(args.tokens, share, shared_as<Shared>().resident);
  const FourBitOperands operands{tokens, {args.weights, share}, args.tokens.scales};
  product(operands, share, args.result, [&](auto start) { tokens.begin(), start(); });
}

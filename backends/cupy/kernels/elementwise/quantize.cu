// Quantizes to int8 or fp8. A TEAM of threads, part of a warp or the whole block, takes the columns that share a scale:
// `width` of them, or the end of a row.
#include "ptx/cp_async.cuh"
#include "common/group_quantizer.cuh"

struct Arguments {
  View<const In, 2> x;
  View<const float, 1> given_scales;
  Code* codes;
  float* scales;
  int* zero_points;
  i64 k, width, spans_per_row, spans;
  ScaleRule rule;
};

template <int SIDE> __device__ Magnitude team_largest(Magnitude value) {
  value = largest_of<TEAM>(value);
  if constexpr (TEAM > 32) {
    __shared__ Magnitude warps[THREADS / 32];
    if (lane() == 0) warps[warp()] = value;
    __syncthreads();
    value = largest_of<32>(warps[lane() % (THREADS / 32)]);
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Arguments args) {
  const i64 index = i64(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / TEAM;
  const i64 row = TEAM > 32 ? index : index / args.spans_per_row;
  const i64 start = (index - row * args.spans_per_row) * args.width;
  const bool live = index < args.spans;
  wait_for_previous_kernel();
  Span<TEAM> span(&args.x.at(row, start), args.x.stride[1], live ? smaller(args.width, args.k - start) : 0);

  float scale, zero_point = 0;
  if constexpr (GIVEN_SCALE) {
    scale = args.given_scales.at(live ? index : 0);
  } else if (const auto [above, below] = span.reach(); ZERO_POINTS) {
    const Magnitude lowest = team_largest<0>(below);
    scale = args.rule(team_largest<1>(above), lowest);
    zero_point = from_float<Int8>(rintf(__uint_as_float(lowest) / scale) - 128);
  } else {
    scale = args.rule(team_largest<0>(larger(above, below)));
  }
  if (live && threadIdx.x % TEAM == 0) {
    args.scales[index] = scale;
    if (ZERO_POINTS) args.zero_points[index] = zero_point;
  }
  Code* to = args.codes + row * args.k + start;
  const Divider divider{scale};
  bool has_nan = false;
  auto to_steps = [&](float x) {
    if constexpr (SEEKS_NAN) has_nan |= x != x;
    return ZERO_POINTS ? rintf(divider.any(x)) + zero_point : divider.any(x);
  };
  span.encode(to_steps, [&](i64 column, CodeRun run) { *reinterpret_cast<CodeRun*>(to + column) = run; });
  if constexpr (SEEKS_NAN)
    if (team_largest<0>(has_nan) && threadIdx.x % TEAM == 0) args.scales[index] = __uint_as_float(NOT_A_NUMBER);
}

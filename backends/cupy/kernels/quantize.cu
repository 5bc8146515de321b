// Quantizes to int8 or fp8. A block takes the columns that share a scale: `width` of them, or the end of a row.
#include "convert.cuh"
#include "memory.cuh"

struct Arguments {
  View<const In, 2> x;
  View<const float, 1> given_scales;
  Code* codes;
  float* scales;
  int* zero_points;
  i64 k, width, scales_per_row;
  double steps, smallest_scale;  // The range is spread over `steps` steps.
};

// RUN is 1 unless rows are contiguous, and start and end on 16 bytes.
template <class T> struct alignas(RUN * sizeof(T)) Run {
  T at[RUN];
};

struct Span {
  i64 row, start, end;
};

__device__ Run<In> load(const Arguments& args, i64 row, i64 column) {
  return *reinterpret_cast<const Run<In>*>(&args.x.at(row, column));
}

// How far the values reach above and below zero. Magnitudes are compared as integers, which keeps their order and puts
// NaN on top: it must reach the scale.
__device__ float2 reach(const Arguments& args, Span span) {
  __shared__ u32 warp_maxima[2][THREADS / 32];
  u32 maxima[2] = {};
#pragma unroll 4
  for (i64 column = span.start + threadIdx.x * RUN; column < span.end; column += THREADS * RUN) {
    const Run<In> run = load(args, span.row, column);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const u32 bits = __float_as_uint(to_float(run.at[i])), magnitude = bits & 0x7fffffff;
      const bool below = ZERO_POINTS && bits >> 31;  // Without zero points, the two sides need not be told apart.
      maxima[0] = larger(maxima[0], below ? 0 : magnitude);
      maxima[1] = larger(maxima[1], below ? magnitude : 0);
    }
  }
#pragma unroll
  for (int side = 0; side <= ZERO_POINTS; ++side) {
    maxima[side] = __reduce_max_sync(WHOLE_WARP, maxima[side]);
    if (lane() == 0) warp_maxima[side][warp()] = maxima[side];
    __syncthreads();
    maxima[side] = __reduce_max_sync(WHOLE_WARP, warp_maxima[side][lane() % (THREADS / 32)]);
  }
  return {__uint_as_float(maxima[0]), __uint_as_float(maxima[1])};
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Arguments args) {
  const i64 start = blockIdx.x % u32(args.scales_per_row) * args.width;
  const Span span{blockIdx.x / u32(args.scales_per_row), start, smaller(start + args.width, args.k)};
  wait_for_previous_kernel();

  float scale, zero_point = 0;
  if (args.given_scales.data) {
    scale = args.given_scales.at(blockIdx.x);
  } else {
    const auto [above, below] = reach(args, span);
    const float steps = args.steps, smallest = args.smallest_scale;
    scale = above / steps + (ZERO_POINTS ? below / steps : 0);  // Their sum could overflow.
    scale = scale < smallest ? smallest : scale;
    if (ZERO_POINTS) zero_point = from_float<Int8>(rintf(below / scale) - 128);
  }
  if (threadIdx.x == 0) {
    args.scales[blockIdx.x] = scale;
    if (ZERO_POINTS) args.zero_points[blockIdx.x] = zero_point;
  }
  for (i64 column = span.start + threadIdx.x * RUN; column < span.end; column += THREADS * RUN) {
    const Run<In> run = load(args, span.row, column);
    Run<Code> codes;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const float steps = to_float(run.at[i]) / scale;
      codes.at[i] = from_float<Code>(ZERO_POINTS ? rintf(steps) + zero_point : steps);
    }
    *reinterpret_cast<Run<Code>*>(args.codes + span.row * args.k + column) = codes;
  }
}

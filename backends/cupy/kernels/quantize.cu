// Quantizes one row in each block, to int8 or fp8.
#include "convert.cuh"
#include "memory.cuh"

struct Arguments {
  View<const In, 2> x;
  View<const float, 1> given_scales;
  Code* codes;
  float* scales;
  i64 k;
  double largest_code, smallest_scale;
};

// RUN is 1 unless rows are contiguous, and start and end on 16 bytes.
template <class T> struct alignas(RUN * sizeof(T)) Run {
  T at[RUN];
};

__device__ Run<In> load(const Arguments& args, i64 column) {
  return *reinterpret_cast<const Run<In>*>(args.x.data + blockIdx.x * args.x.stride[0] + column * args.x.stride[1]);
}

// Magnitudes are compared as integers, which keeps their order and puts NaN on top: it must reach the scale.
__device__ float row_scale(const Arguments& args) {
  __shared__ u32 warp_maxima[THREADS / 32];
  u32 maximum = 0;
#pragma unroll 4
  for (i64 column = threadIdx.x * RUN; column < args.k; column += THREADS * RUN) {
    const Run<In> run = load(args, column);
#pragma unroll
    for (int i = 0; i < RUN; ++i) maximum = larger(maximum, __float_as_uint(to_float(run.at[i])) & 0x7fffffff);
  }
  maximum = __reduce_max_sync(WHOLE_WARP, maximum);
  if (lane() == 0) warp_maxima[warp()] = maximum;
  __syncthreads();
  maximum = __reduce_max_sync(WHOLE_WARP, warp_maxima[lane() % (THREADS / 32)]);
  const float scale = __uint_as_float(maximum) / float(args.largest_code), smallest = args.smallest_scale;
  return scale < smallest ? smallest : scale;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Arguments args) {
  wait_for_previous_kernel();
  const View<const float, 1> given = args.given_scales;
  const float scale = given.data ? given.data[blockIdx.x * given.stride[0]] : row_scale(args);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
  for (i64 column = threadIdx.x * RUN; column < args.k; column += THREADS * RUN) {
    const Run<In> run = load(args, column);
    Run<Code> codes;
#pragma unroll
    for (int i = 0; i < RUN; ++i) codes.at[i] = from_float<Code>(to_float(run.at[i]) / scale);
    *reinterpret_cast<Run<Code>*>(args.codes + blockIdx.x * args.k + column) = codes;
  }
}

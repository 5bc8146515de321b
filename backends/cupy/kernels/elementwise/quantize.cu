// Per-token or per-block quantization to int8 or fp8.
//
// A group is the columns that share a scale: `width` of them, or the end of a row. GROUP_THREADS threads take each
// group, and are either part of a warp or the whole block.
#include "common/group_quantizer.cuh"
#include "common/warp.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  View<const In, 2> x;
  View<const float, 1> given_scales;
  Code* codes;
  float* scales;
  int* zero_points;
  i64 k, width, groups_per_row, groups;
  ScaleRule rule;
};

// Each BUFFER has its own shared memory, so that two reductions in a row need no barrier between them.
template <int BUFFER> __device__ AbsBits group_reduce_max(AbsBits value) {
  value = warp_reduce_max<GROUP_THREADS>(value);
  if constexpr (GROUP_THREADS > 32) {
    __shared__ AbsBits warps[THREADS / 32];
    if (lane_id() == 0) warps[warp_id()] = value;
    __syncthreads();
    value = warp_reduce_max<32>(warps[lane_id() % (THREADS / 32)]);
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Arguments args) {
  const i64 index = i64(blockIdx.x) * (THREADS / GROUP_THREADS) + threadIdx.x / GROUP_THREADS;
  const i64 row = GROUP_THREADS > 32 ? index : index / args.groups_per_row;
  const i64 start = (index - row * args.groups_per_row) * args.width;
  const bool valid = index < args.groups;
  pdl_wait();
  GroupQuantizer<GROUP_THREADS> group(&args.x.at(row, start), args.x.stride[1],
                                      valid ? minimum(args.width, args.k - start) : 0);

  float scale, zero_point = 0;
  if constexpr (GIVEN_SCALE) {
    scale = args.given_scales.at(valid ? index : 0);
  } else if (const auto [above, below] = group.range(); ZERO_POINTS) {
    const AbsBits lowest = group_reduce_max<0>(below);
    scale = args.rule(group_reduce_max<1>(above), lowest);
    zero_point = from_float<Int8>(rintf(__uint_as_float(lowest) / scale) - 128);
  } else {
    scale = args.rule(group_reduce_max<0>(maximum(above, below)));
  }
  if (valid && threadIdx.x % GROUP_THREADS == 0) {
    args.scales[index] = scale;
    if (ZERO_POINTS) args.zero_points[index] = zero_point;
  }
  Code* to = args.codes + row * args.k + start;
  const FastDivider divider{scale};
  bool has_nan = false;
  auto to_steps = [&](float x) {
    if constexpr (CHECKS_NAN) has_nan |= x != x;
    return ZERO_POINTS ? rintf(divider.divide(x)) + zero_point : divider.divide(x);
  };
  group.quantize(to_steps, [&](i64 column, CodeVector codes) { *reinterpret_cast<CodeVector*>(to + column) = codes; });
  if constexpr (CHECKS_NAN)
    if (group_reduce_max<0>(has_nan) && threadIdx.x % GROUP_THREADS == 0)
      args.scales[index] = __uint_as_float(NAN_BITS);
}

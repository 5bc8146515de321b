// Fused residual add and RMSNorm, with a block for each token. Each thread keeps its first vector of columns in
// registers, and reads any others twice.
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  View<const T, 2> residual, addend;
  View<const Weight, 1> weight;
  T *normed, *total;
  i64 k;
  double eps;
};

using Columns = Vector<T, VEC_SIZE>;

__device__ Columns add(const Arguments& args, i64 column) {
  Columns total = Columns::load(&args.residual.at(blockIdx.x, 0), args.residual.stride[1], column);
  if (ADDS) {
    const Columns addend = Columns::load(&args.addend.at(blockIdx.x, 0), args.addend.stride[1], column);
#pragma unroll
    for (int i = 0; i < VEC_SIZE; ++i) total.at[i] = from_float<T>(to_float(total.at[i]) + to_float(addend.at[i]));
  }
  return total;
}

__device__ float block_reduce_sum(float value) {
  __shared__ float warps[THREADS / 32];
  value = warp_reduce_sum(value);
  if (lane_id() == 0) warps[warp_id()] = value;
  __syncthreads();
  return warp_reduce_sum(lane_id() < THREADS / 32 ? warps[lane_id()] : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) add_rms_norm(const __grid_constant__ Arguments args) {
  const i64 first = threadIdx.x * VEC_SIZE, row = blockIdx.x * args.k;
  const auto weights_at = [&](i64 column) {
    return Vector<Weight, VEC_SIZE>::load(args.weight.data, args.weight.stride[0], column);
  };
  if (first < args.k) prefetch_l2(&args.weight.at(first));
  pdl_wait();
  const auto first_weights = first < args.k ? weights_at(first) : Vector<Weight, VEC_SIZE>{};
  const Columns first_total = first < args.k ? add(args, first) : Columns{};

  float squares = 0;
  for (i64 column = first; column < args.k; column += THREADS * VEC_SIZE) {
    const Columns total = column == first ? first_total : add(args, column);
    for (const T each : total.at) squares += to_float(each) * to_float(each);
    if (ADDS) total.store(args.total + row + column);
  }
  const float inv_rms = rsqrtf(block_reduce_sum(squares) / args.k + float(args.eps));

  for (i64 column = first; column < args.k; column += THREADS * VEC_SIZE) {
    const auto weights = column == first ? first_weights : weights_at(column);
    Columns x = column == first ? first_total : add(args, column);
#pragma unroll
    for (int i = 0; i < VEC_SIZE; ++i) x.at[i] = from_float<T>(to_float(x.at[i]) * inv_rms * to_float(weights.at[i]));
    x.store(args.normed + row + column);
  }
}

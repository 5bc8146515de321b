// A block for each token. Each thread keeps its first run of columns in registers, and reads any others twice.
#include "ptx/convert.cuh"
#include "ptx/cp_async.cuh"

struct Arguments {
  View<const T, 2> residual, addend;
  View<const Weight, 1> weight;
  T *normed, *total;
  i64 k;
  double eps;
};

using Columns = Run<T, RUN>;

__device__ Columns add(const Arguments& args, i64 column) {
  Columns total = Columns::load(&args.residual.at(blockIdx.x, 0), args.residual.stride[1], column);
  if (ADDS) {
    const Columns addend = Columns::load(&args.addend.at(blockIdx.x, 0), args.addend.stride[1], column);
#pragma unroll
    for (int i = 0; i < RUN; ++i) total.at[i] = from_float<T>(to_float(total.at[i]) + to_float(addend.at[i]));
  }
  return total;
}

__device__ float sum_of_block(float value) {
  __shared__ float warps[THREADS / 32];
  value = sum_of_warp(value);
  if (lane() == 0) warps[warp()] = value;
  __syncthreads();
  return sum_of_warp(lane() < THREADS / 32 ? warps[lane()] : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) add_rms_norm(const __grid_constant__ Arguments args) {
  const i64 first = threadIdx.x * RUN, row = blockIdx.x * args.k;
  const auto weights_at = [&](i64 column) {
    return Run<Weight, RUN>::load(args.weight.data, args.weight.stride[0], column);
  };
  if (first < args.k) prefetch_line(&args.weight.at(first));
  wait_for_previous_kernel();
  const auto first_weights = first < args.k ? weights_at(first) : Run<Weight, RUN>{};
  const Columns first_total = first < args.k ? add(args, first) : Columns{};

  float squares = 0;
  for (i64 column = first; column < args.k; column += THREADS * RUN) {
    const Columns total = column == first ? first_total : add(args, column);
    for (const T each : total.at) squares += to_float(each) * to_float(each);
    if (ADDS) total.store(args.total + row + column);
  }
  const float shrink = rsqrtf(sum_of_block(squares) / args.k + float(args.eps));

  for (i64 column = first; column < args.k; column += THREADS * RUN) {
    const auto weights = column == first ? first_weights : weights_at(column);
    Columns x = column == first ? first_total : add(args, column);
#pragma unroll
    for (int i = 0; i < RUN; ++i) x.at[i] = from_float<T>(to_float(x.at[i]) * shrink * to_float(weights.at[i]));
    x.store(args.normed + row + column);
  }
}

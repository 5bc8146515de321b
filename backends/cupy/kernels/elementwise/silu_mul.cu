// A thread for each run of columns.
#include "ptx/convert.cuh"
#include "ptx/cp_async.cuh"

struct Arguments {
  View<const T, 2> gate, up;
  T* out;
  i64 m, n;
};

extern "C" __global__ void __launch_bounds__(THREADS) silu_mul(const Arguments args) {
  const i64 place = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN, row = place / args.n, column = place % args.n;
  wait_for_previous_kernel();
  if (row >= args.m) return;
  auto x = Run<T, RUN>::load(&args.gate.at(row, 0), args.gate.stride[1], column);
  const auto up = Run<T, RUN>::load(&args.up.at(row, 0), args.up.stride[1], column);
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    const float gate = to_float(x.at[i]);
    x.at[i] = from_float<T>(__fdividef(gate, 1 + __expf(-gate)) * to_float(up.at[i]));
  }
  x.store(args.out + place);
}

// The SwiGLU activation, silu(gate) * up, with a thread for each vector of columns.
#include "ptx/convert.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  View<const T, 2> gate, up;
  T* out;
  i64 m, n;
};

extern "C" __global__ void __launch_bounds__(THREADS) silu_mul(const Arguments args) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC_SIZE;
  const i64 row = index / args.n, column = index % args.n;
  pdl_wait();
  if (row >= args.m) return;
  auto x = Vector<T, VEC_SIZE>::load(&args.gate.at(row, 0), args.gate.stride[1], column);
  const auto up = Vector<T, VEC_SIZE>::load(&args.up.at(row, 0), args.up.stride[1], column);
#pragma unroll
  for (int i = 0; i < VEC_SIZE; ++i) {
    const float gate = to_float(x.at[i]);
    x.at[i] = from_float<T>(__fdividef(gate, 1 + __expf(-gate)) * to_float(up.at[i]));
  }
  x.store(args.out + index);
}

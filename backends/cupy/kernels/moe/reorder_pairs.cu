// The column gather for act-order experts, each of which has its own order. A block writes one pair's row:
// out[row, j] = x[source, order[expert, j]], or zero where that is no column of x.
#include "moe/pairs.cuh"

struct Arguments {
  Pairs pairs;
  View<const Element, 2> x;
  View<const u32, 2> order;
  Element* out;
  i64 k, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) reorder_pairs(const __grid_constant__ Arguments args) {
  pdl_wait();
  const int expert = args.pairs.expert(blockIdx.x), row = args.pairs.row(blockIdx.x);
  if (expert < 0) return;
  const int source = GATHERS ? blockIdx.x / TOP_K : row;
#pragma unroll 4
  for (int j = threadIdx.x; j < int(args.columns); j += THREADS) {
    const u32 column = args.order.at(expert, j);
    args.out[row * args.columns + j] = column < args.k ? args.x.at(source, column) : Element{};
  }
}

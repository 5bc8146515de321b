// Sums each token's weighted expert outputs in float32, in the order of its places. A thread has one vector of columns.
#include "moe/pairs.cuh"
#include "ptx/convert.cuh"

struct Arguments {
  Pairs pairs;
  const Term* terms;
  Out* out;
  i64 m, n;
};

// The terms are loaded in batches, so that their latencies overlap. With FEW tokens latency is all that counts, so the
// batches are longer and their rows are looked up early (pairs.cuh). With many, occupancy counts more.
constexpr int BATCH = minimum(TOP_K, FEW ? 8 : 2);

extern "C" __global__ void __launch_bounds__(THREADS, FEW ? 1 : 1536 / THREADS)
    sum_pairs(const __grid_constant__ Arguments args) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC_SIZE;
  const i64 token = minimum(index / args.n, args.m - 1), column = index % args.n;
  if (!FEW) pdl_wait();
  float sums[VEC_SIZE] = {};
  for (int first = 0; first < TOP_K; first += BATCH) {
    int rows[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) rows[i] = first + i < TOP_K ? args.pairs.row<FEW>(token * TOP_K + first + i) : -1;
    if (FEW && first == 0) pdl_wait();
    Vector<Term, VEC_SIZE> terms[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (rows[i] >= 0) terms[i] = terms->load(args.terms + rows[i] * args.n, 1, column);
#pragma unroll
    for (int i = 0; i < BATCH * VEC_SIZE; ++i) sums[i % VEC_SIZE] += to_float(terms[i / VEC_SIZE].at[i % VEC_SIZE]);
  }
  if (index >= args.m * args.n) return;
  Vector<Out, VEC_SIZE> result;
#pragma unroll
  for (int i = 0; i < VEC_SIZE; ++i) result.at[i] = from_float<Out>(sums[i]);
  result.store(args.out + index);
}

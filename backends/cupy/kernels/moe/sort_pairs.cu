// A counting sort of the pairs by expert, in one launch.
//
// Every block counts all the pairs, which costs less than a grid-wide barrier would, and then places only its own: one
// for each thread. Atomics decide the order within an expert. No result depends on that order, as a GEMM computes each
// of its rows alike.
#include "common/warp.cuh"
#include "moe/pairs.cuh"

// Returns the sum of the lower threads' values.
__device__ u64 block_exclusive_sum(u64 value) {
  __shared__ u64 warps[THREADS / 32];
  const u64 inclusive = warp_inclusive_sum(value);
  if (lane_id() == 31) warps[warp_id()] = inclusive;
  __syncthreads();
  const u64 below = lane_id() < warp_id() ? warps[lane_id()] : 0;
  return (u64(warp_reduce_sum(u32(below >> 32))) << 32 | warp_reduce_sum(u32(below))) + inclusive - value;
}

// There is also a thread for each expert.
extern "C" __global__ void __launch_bounds__(THREADS) sort_pairs(const __grid_constant__ Pairs pairs) {
  constexpr int BATCH = 8;
  __shared__ int earlier[THREADS], own[THREADS], later[THREADS];  // These count the pairs of other blocks, and of this.
  const int expert = threadIdx.x, count = pairs.count, pair = blockIdx.x * THREADS + threadIdx.x;
  earlier[expert] = own[expert] = later[expert] = 0;
  __syncthreads();
  pdl_wait();

  const int chosen = pair < count ? pairs.expert(pair) : -1;
  for (int start = threadIdx.x; gridDim.x > 1 && start < count; start += BATCH * THREADS) {
    int experts[BATCH];  // The ids are loaded in batches, as the atomics would otherwise serialize the loads.
#pragma unroll
    for (int i = 0; i < BATCH; ++i) experts[i] = pairs.expert(minimum(start + i * THREADS, count - 1));
#pragma unroll
    for (int i = 0, other = start; i < BATCH; ++i, other += THREADS)
      if (other < count && other != pair && experts[i] >= 0)
        atomicAdd((other < pair ? earlier : later) + experts[i], 1);
  }
  const int rank = chosen < 0 ? 0 : atomicAdd(own + chosen, 1);
  __syncthreads();

  // One scan sums the rows in its low half and the tiles in its high half.
  const int rows = earlier[expert] + own[expert] + later[expert], tiles = ceil_div(rows, TOKENS);
  const u64 starts = block_exclusive_sum(u64(tiles) << 32 | rows);
  const int first_row = u32(starts), first_tile = starts >> 32;
  earlier[expert] += first_row;
  // An expert's tiles are about equally high, in steps of 16 rows, as a low tile costs more for each row.
  constexpr int STEP = minimum(TOKENS, 16);
  const int steps = ceil_div(rows, STEP);
  for (int i = blockIdx.x; i < tiles; i += gridDim.x) {
    const int start = STEP * (steps / tiles * i + minimum(i, steps % tiles));
    const int height = STEP * (steps / tiles + (i < steps % tiles));
    pairs.tiles[first_tile + i] = {expert, first_row + start, minimum(rows - start, height)};
  }
  if (blockIdx.x == 0 && expert == THREADS - 1) *pairs.tile_count = first_tile + tiles;
  __syncthreads();

  const int row = chosen < 0 ? -1 : earlier[chosen] + rank;
  if (pair < count) pairs.row_of_pair[pair] = row;
  if (row >= 0) pairs.pair_of_row[row] = pair;
}

// Lane and warp indices, and warp-wide reductions and scans by shuffles.
#pragma once
#include "common/types.cuh"

constexpr u32 FULL_MASK = 0xffffffffu;

__device__ inline u32 lane_id() { return threadIdx.x % 32; }
__device__ inline u32 warp_id() { return threadIdx.x / 32; }

// The shuffle tells the compiler that the index is warp-uniform.
__device__ inline u32 uniform_warp_id() { return __shfl_sync(FULL_MASK, warp_id(), 0); }

// In a tensor-core fragment, a quad of four lanes holds each row: a lane has Pack `lane_in_quad` of row `quad_id`. The
// PTX manual calls these two threadID_in_group and groupID.
__device__ inline int quad_id() { return lane_id() / 4; }
__device__ inline int lane_in_quad() { return lane_id() % 4; }

// Every lane receives the sum.
template <class T> __device__ T warp_reduce_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(FULL_MASK, value, distance);
  return value;
}
template <> __device__ inline u32 warp_reduce_sum(u32 value) { return __reduce_add_sync(FULL_MASK, value); }

// Every lane receives the maximum of its group of LANES adjacent lanes.
template <int LANES> __device__ u32 warp_reduce_max(u32 value) {
  if constexpr (LANES >= 32) value = __reduce_max_sync(FULL_MASK, value);
#pragma unroll
  for (int distance = 1; distance < LANES % 32; distance *= 2)
    value = maximum(value, __shfl_xor_sync(FULL_MASK, value, distance));
  return value;
}

// Returns the sum of this lane's value and those of all lower lanes.
template <class T> __device__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(FULL_MASK, value, distance);
    value += lane_id() >= distance ? below : 0;
  }
  return value;
}

// The persistent tile scheduler. The grid is no larger than the GPU, and its clusters take the tiles round-robin.
//
// Tiles are numbered group by group, and a plain GEMM is one group. Within a group the rasterization is swizzled: it
// goes down a band of BAND tokens and then across, so that the blocks that run together share operands in L2.
#pragma once
#include "ptx/cluster.cuh"

struct WorkTile {
  int group, first_token, first_output;
  int tokens;  // This counts to the end of the group, so it may exceed a tile. In a cluster it may be negative.
};

struct ProblemShape {
  View<const Size, 1> group_sizes;
  i64 groups, m, n, k;  // The launcher keeps each small enough for int.
};

// Every warp that needs the tiles keeps its own scheduler, and all of its lanes take part in each call.
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const ProblemShape& shape)
      : shape(shape), tiles_n(ceil_div<u32>(shape.n, CLUSTER_TILE_N)),
        tile(int(blockIdx.x / CLUSTER) - int(gridDim.x / CLUSTER)) {}

  // Moves to this block's next tile, and returns whether there is one.
  __device__ bool advance() {
    tile += gridDim.x / CLUSTER;
    if constexpr (!GROUPED) return tile < tiles_of(shape.m);
    while (group_lane() == 32 && has_unread_groups()) read_next_groups();
    return group_lane() < 32;
  }

  // Returns the row after the last group. The scheduler cannot be used afterwards.
  __device__ int end_of_last_group() {
    while (has_unread_groups()) read_next_groups();
    return __shfl_sync(FULL_MASK, row_end, 31);
  }

  __device__ WorkTile current() const {
    if constexpr (!GROUPED) return locate(0, tile, 0, shape.m);
    const int size = __shfl_sync(FULL_MASK, rows, group_lane());
    const u32 first_tile = __shfl_sync(FULL_MASK, tile_end, group_lane()) - tiles_of(size);
    return locate(first_group + group_lane(), tile - first_tile, __shfl_sync(FULL_MASK, row_end, group_lane()) - size,
                  size);
  }

 private:
  // The tiles of multicast blocks are adjacent along M (tokens), or with SWAP_AB along N (outputs).
  static constexpr u32 CLUSTER_M = SWAP_AB ? 1 : MULTICAST;
  static constexpr u32 CLUSTER_TILE_M = CLUSTER_M * TOKENS, CLUSTER_TILE_N = MULTICAST / CLUSTER_M * OUTPUTS;
  static constexpr u32 BAND = 2048, BAND_TILES = BAND / CLUSTER_TILE_M;

  __device__ u32 tiles_of(u32 size) const { return ceil_div(size, CLUSTER_TILE_M) * tiles_n; }

  __device__ bool has_unread_groups() const { return first_group + 32 < shape.groups; }

  // Returns the lane that holds this tile's group, or 32 if none does.
  __device__ int group_lane() const { return __popc(__ballot_sync(FULL_MASK, tile >= tile_end)); }

  __device__ WorkTile locate(int group, u32 index, int first_row, int size) const {
    const u32 top = index / (BAND_TILES * tiles_n) * BAND_TILES, in_band = index - top * tiles_n;
    const u32 height = minimum(ceil_div<u32>(size, CLUSTER_TILE_M) - top, BAND_TILES);
    const int row = (top + in_band % height) * CLUSTER_TILE_M + block_rank_in_cluster() % CLUSTER_M * TOKENS;
    const int column = in_band / height * CLUSTER_TILE_N + block_rank_in_cluster() % MULTICAST / CLUSTER_M * OUTPUTS;
    return {group, first_row + row, column, size - row};
  }

  // The host has not checked the sizes, so a negative one counts as 0 and the groups are cut off at M. Their sum may
  // exceed 32 bits.
  __device__ void read_next_groups() {
    first_group += 32;
    const u32 m = shape.m, group = first_group + lane_id(), start = __shfl_sync(FULL_MASK, row_end, 31);
    const u32 size = group < shape.groups ? clamp<i64>(shape.group_sizes.at(group), 0, m) : 0;
    row_end = minimum<u64>(start + warp_inclusive_sum<u64>(size), m);
    const u32 previous_end = __shfl_up_sync(FULL_MASK, row_end, 1);
    rows = row_end - (lane_id() ? previous_end : start);
    tile_end = __shfl_sync(FULL_MASK, tile_end, 31) + warp_inclusive_sum(tiles_of(rows));
  }

  const ProblemShape& shape;
  u32 tiles_n, tile;
  // Lane i holds the size of group `first_group + i`, and where its rows and its tiles end.
  int first_group = -32;
  u32 rows = 0, row_end = 0, tile_end = 0;
};

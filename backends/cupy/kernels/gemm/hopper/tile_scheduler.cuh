// Which tiles of the result a block computes. The grid is as large as the GPU, and deals them out in turn.
//
// Tiles are numbered group by group; a plain product is one group. Within a group they go down a band of BAND tokens,
// then across, so that the blocks that run together share operands in L2.
#pragma once
#include "gemm/hopper/pipeline.cuh"

struct Job {
  int group, first_token, first_output;
  int tokens;  // Up to the end of the group: it may exceed a tile, and in a cluster it may be negative.
};

struct Extent {
  View<const Size, 1> group_sizes;
  i64 groups, m, n, k;  // The launcher keeps each small enough for int.
};

// Every warp that needs the jobs keeps its own schedule, and all of its lanes take part.
class Schedule {
 public:
  __device__ explicit Schedule(const Extent& extent)
      : extent(extent), across(ceil_div<u32>(extent.n, WIDTH)),
        tile(int(blockIdx.x / CLUSTER) - int(gridDim.x / CLUSTER)) {}

  // Moves to this block's next tile, if there is one.
  __device__ bool advance() {
    tile += gridDim.x / CLUSTER;
    if constexpr (!GROUPED) return tile < tiles_of(extent.m);
    while (owner() == 32 && has_unread_groups()) read_next_groups();
    return owner() < 32;
  }

  // Uses the schedule up.
  __device__ int end_of_last_group() {
    while (has_unread_groups()) read_next_groups();
    return __shfl_sync(WHOLE_WARP, row_end, 31);
  }

  __device__ Job job() const {
    if constexpr (!GROUPED) return locate(0, tile, 0, extent.m);
    const int size = __shfl_sync(WHOLE_WARP, rows, owner());
    const u32 first_tile = __shfl_sync(WHOLE_WARP, tile_end, owner()) - tiles_of(size);
    return locate(first_group + owner(), tile - first_tile, __shfl_sync(WHOLE_WARP, row_end, owner()) - size, size);
  }

 private:
  // Sharers' tiles lie one below the other, or side by side if the kernel is TRANSPOSED.
  static constexpr u32 DOWN = TRANSPOSED ? 1 : SHARERS, HEIGHT = DOWN * TOKENS, WIDTH = SHARERS / DOWN * OUTPUTS;
  static constexpr u32 BAND = 2048, BAND_TILES = BAND / HEIGHT;

  __device__ u32 tiles_of(u32 size) const { return ceil_div(size, HEIGHT) * across; }

  __device__ bool has_unread_groups() const { return first_group + 32 < extent.groups; }

  // The lane that knows this tile's group, or 32.
  __device__ int owner() const { return __popc(__ballot_sync(WHOLE_WARP, tile >= tile_end)); }

  __device__ Job locate(int group, u32 index, int first_row, int size) const {
    const u32 top = index / (BAND_TILES * across) * BAND_TILES, in_band = index - top * across;
    const u32 height = smaller(ceil_div<u32>(size, HEIGHT) - top, BAND_TILES);
    const int row = (top + in_band % height) * HEIGHT + place_in_cluster() % DOWN * TOKENS;
    const int column = in_band / height * WIDTH + place_in_cluster() % SHARERS / DOWN * OUTPUTS;
    return {group, first_row + row, column, size - row};
  }

  // Sizes are unchecked: a negative one counts as 0, and the groups are cut off at M. Their sum may pass 32 bits.
  __device__ void read_next_groups() {
    first_group += 32;
    const u32 m = extent.m, group = first_group + lane(), start = __shfl_sync(WHOLE_WARP, row_end, 31);
    const u32 size = group < extent.groups ? clamp<i64>(extent.group_sizes.at(group), 0, m) : 0;
    row_end = smaller<u64>(start + running_sum<u64>(size), m);
    const u32 previous_end = __shfl_up_sync(WHOLE_WARP, row_end, 1);
    rows = row_end - (lane() ? previous_end : start);
    tile_end = __shfl_sync(WHOLE_WARP, tile_end, 31) + running_sum(tiles_of(rows));
  }

  const Extent& extent;
  u32 across, tile;
  // Lane i knows group `first_group + i`.
  int first_group = -32;
  u32 rows = 0, row_end = 0, tile_end = 0;
};

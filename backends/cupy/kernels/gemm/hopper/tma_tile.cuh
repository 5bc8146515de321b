// An operand tile that TMA loads and wgmma reads. Its rows are 128 bytes, in the swizzle of common/tile.cuh, which is
// the layout that both expect.
#pragma once
#include "ptx/tma.cuh"

// Each of the BLOCKS that need the tile loads a box of ROWS / BLOCKS rows, and multicasts it to all of them.
template <int ROWS, int BLOCKS> struct alignas(1024) TmaTile {
  static constexpr int BOX_ROWS = ROWS / BLOCKS;
  static_assert(BOX_ROWS % 8 == 0, "the swizzle repeats after 8 rows");
  u8 bytes[ROWS][128];

  __device__ static int box_row() { return BLOCKS == 1 ? 0 : block_rank_in_cluster() * BOX_ROWS; }

  __device__ void load(const TensorMap& map, Mbarrier& full, int matrix, int row, int column) {
    map.load<BLOCKS>(bytes[box_row()], full, matrix, row + box_row(), column);
  }

  // TMA is slower on out-of-bounds rows than on real ones. So a last, partial tile has a descriptor of its own, whose
  // box has just the real rows. The tile's other rows are left as they are.
  __device__ void load_tail(const TensorMap& tail, Mbarrier& full, int row, int column) {
    tail.load<1>(bytes, full, 0, row, column);
  }

  __device__ static void prefetch(const TensorMap& map, int row, int column) {
    map.prefetch(0, row + box_row(), column);
  }
};

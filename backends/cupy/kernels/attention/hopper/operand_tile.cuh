// Rows of queries, keys or values in shared memory, as wgmma reads them: in blocks of 64 columns, each in the 128-byte
// swizzle.
#pragma once
#include "ptx/wgmma.cuh"

template <int HEIGHT, int WIDTH> struct alignas(1024) OperandTile {
  static constexpr int BLOCK_BYTES = 128 * HEIGHT;
  u8 blocks[WIDTH / 64][HEIGHT][128];

  // Returns the place of one of the eight 16-byte vectors that a row has in a block.
  __device__ u8* vector_at(u32 block, u32 row, u32 vector) { return &blocks[block][row][(vector ^ row % 8) * 16]; }

  // Describes the rows from `row` on, for a wgmma that reduces over the 16 columns of `step`.
  __device__ u64 k_major(int row, int step) const {
    return SmemDescriptor(blocks[0][row]).at_byte(step / 4 * BLOCK_BYTES + step % 4 * 32);
  }

  // Describes the columns from `column` on, for a transposing wgmma that reduces over the 16 rows of `step`. The field
  // at bit 16 is the distance from one block to the next.
  __device__ u64 mn_major(int column, int step) const {
    return SmemDescriptor(blocks[column / 64]).at_byte(16 * 128 * step) + (u64(BLOCK_BYTES / 16) << 16);
  }
};

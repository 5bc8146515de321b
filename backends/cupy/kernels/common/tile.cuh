// A swizzled tile in shared memory. It is filled by cp.async from any strided source, and read as mma fragments.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma.cuh"

// The tile is copied in vectors of COPY_BYTES, 16 or 4, where the source's rows are contiguous, and start and end on
// such a boundary. For any other source COPY_BYTES is 0, and a vector is one element. A tile that warps read a row at a
// time need not be SWIZZLED.
template <class T, int ROWS, int COLUMNS, int COPY_BYTES, int L2_PREFETCH_BYTES = 0, bool SWIZZLED = true> struct Tile {
  static constexpr int PER_16_BYTES = 16 / sizeof(T);
  static constexpr int VEC_SIZE = COPY_BYTES ? COPY_BYTES / sizeof(T) : 1, VECS_PER_ROW = COLUMNS / VEC_SIZE;

  // The 128-byte swizzle XORs the index of each 16 bytes with the row's number, which puts 8 successive rows in
  // different banks. Padding would too, but cp.async slows down when a cache line straddles two of shared memory's.
  static constexpr u32 PITCH = 128 * ceil_div<u32>(COLUMNS * sizeof(T), 128), SWIZZLE_MASK = SWIZZLED ? 0x70 : 0;
  alignas(128) u8 bytes[ROWS * PITCH];

  __device__ static constexpr u32 offset(u32 row, u32 column) {
    return row * PITCH + (column * u32(sizeof(T)) ^ row % 8 * 16 * SWIZZLED);
  }

  // Returns the address at offset(r0 + r1, c0 + c1) from the offsets of the two parts, which must share no bit below 8
  // rows or 128 bytes. With one part fixed for a thread and the other a constant, an address costs next to nothing.
  __device__ u8* address(u32 varying, u32 constant) const {
    return with_immediate(bytes + (varying ^ (constant & SWIZZLE_MASK)), constant & ~SWIZZLE_MASK);
  }

  // Returns the tile from `column` on, which must be at a multiple of 128 bytes. A warp that takes this once has
  // constant offsets afterwards, which cost no instructions.
  __device__ const Tile& from_column(u32 column) const {
    return *reinterpret_cast<const Tile*>(bytes + column * u32(sizeof(T)));
  }

  // U must be at most 16 bytes and aligned, as the swizzle separates anything larger.
  template <class U = T> __device__ const U& at(u32 byte) const { return *reinterpret_cast<const U*>(bytes + byte); }

  // Starts copying one vector to an `address`. One that is not `valid` is zero-filled: a GEMM multiplies it by zeros,
  // so it must not be NaN.
  __device__ void copy_vector(u32 varying, u32 constant, const T* from, bool valid) {
    T* to = reinterpret_cast<T*>(address(varying, constant));
    if constexpr (COPY_BYTES > 0)
      cp_async<COPY_BYTES, L2_PREFETCH_BYTES>(to, from, valid);
    else
      *to = valid ? *from : T{};
  }

  // In the following, `row` is a multiple of 8 and `column` a multiple of the fragment's width.

  // Loads the A operand of one mma.
  __device__ Fragment<T> a_fragment(int row, int column) const { return fragment<2, false>(row, column); }

  // Loads the B operands of two mmas that follow each other along K. A tile of fewer than 8 rows repeats them.
  __device__ Fragment<T> b_fragments(int row, int column) const { return fragment<1, false>(row, column); }

  // Loads the B operands of two mmas that reduce over 16 rows, for 8 columns each.
  __device__ Fragment<T> transposed_b_fragments(int row, int column) const { return fragment<2, true>(row, column); }

 private:
  // Loads four 8-row matrices, HEIGHT of them one below the other.
  template <int HEIGHT, bool TRANSPOSE> __device__ Fragment<T> fragment(int row, int column) const {
    constexpr int WRAP = minimum(ROWS, 8 * HEIGHT);
    Fragment<T> f;
    if constexpr (sizeof(T) < 4) {
      const u32 lane_offset = offset(lane_id() % WRAP, lane_id() / (8 * HEIGHT) * PER_16_BYTES);
      const u8* start = address(lane_offset, offset(row, column));
      ldmatrix_x4<TRANSPOSE>(f.at[0].bits, f.at[1].bits, f.at[2].bits, f.at[3].bits, start);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = row + i % HEIGHT * 8, c = column + i / HEIGHT * 8, pair = 2 * lane_in_quad();
        if constexpr (TRANSPOSE)
          f.at[i] = {at(offset(r + pair, c + quad_id())), at(offset(r + pair + 1, c + quad_id()))};
        else
          f.at[i] = at<Pack<T>>(offset(r + quad_id() % WRAP, c + pair));
      }
    }
    return f;
  }
};

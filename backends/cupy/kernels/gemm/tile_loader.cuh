// A block-wide tile loader, which copies successive tiles along K from some rows of a matrix to shared memory.
//
// A thread keeps its position in the tile, so that its address is computed once. In a kernel that does little with each
// byte, address arithmetic is the first bottleneck.
#pragma once
#include "common/tile.cuh"
#include "ptx/pdl.cuh"

template <class T, int ROWS, int COLUMNS, int COPY_BYTES, int THREADS, bool SWIZZLED = true> struct TileLoader {
  static_assert((THREADS & (THREADS - 1)) == 0, "swizzled offsets are added bit by bit");
  using SmemTile = Tile<T, ROWS, COLUMNS, COPY_BYTES, 0, SWIZZLED>;

  // The loader covers `rows` rows from `first_row`. It leaves a tile's other rows as they are: in a GEMM they affect
  // only accumulators that are never stored.
  __device__ TileLoader(View<const T, 2> matrix, i64 first_row, int rows, int columns)
      : base(matrix.data + first_row * matrix.stride[0]), row_stride(matrix.stride[0]),
        column_stride(COPY_BYTES ? 1 : matrix.stride[1]), rows(rows), columns(columns),
        source(base + thread_row() * row_stride + thread_column() * column_stride), rows_below(rows - thread_row()),
        columns_right(columns - thread_column()), smem_offset(SmemTile::offset(thread_row(), thread_column())) {
    // This hides where the values came from, or the compiler would save registers by recomputing them for each tile.
    asm("" : "+l"(source), "+r"(rows_below), "+r"(columns_right), "+r"(smem_offset));
  }

  // Starts copying the tile that begins at `column`.
  __device__ void load(SmemTile& tile, int column) const {
    constexpr int UNROLL = COPY_BYTES == 16 ? ROWS : 2;
    const T* from = source + u32(column) * (COPY_BYTES ? 1 : column_stride);
#pragma unroll UNROLL
    for (int r = 0; r < ROWS; r += THREAD_ROWS, from += THREAD_ROWS * row_stride) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += THREADS_PER_ROW * SmemTile::VEC_SIZE) {
        const bool inside = SmemTile::VECS_PER_ROW % THREADS_PER_ROW == 0 || thread_column() < COLUMNS - c;
        if (inside && r < rows_below)
          tile.copy_vector(smem_offset, SmemTile::offset(r, c), from + c * column_stride, c < columns_right - column);
      }
    }
  }

  // Prefetches the first tile into L2. Prefetching more would slow the previous kernel, which is still running. A warp
  // issues one bulk request at a time, so the rows are distributed among the warps.
  __device__ void prefetch_first(int column) const {
    const int row = lane_id() * (THREADS / 32) + warp_id();
    if (COPY_BYTES == 16 && row < rows && columns > column)
      prefetch_l2_bulk(base + row * row_stride + column, minimum(columns - column, COLUMNS) * sizeof(T));
  }

 private:
  // The thread layout is THREAD_ROWS by THREADS_PER_ROW, and is repeated until it covers the tile. Each further
  // row of a thread needs an address and a predicate, so the layout is as tall as whole cache lines allow. The
  // 8-bit GEMMs are bound by memory instead, which serves a warp's longer runs faster.
  __device__ static constexpr int threads_per_row(int threads) {
    const bool taller = COPY_BYTES == 16 && sizeof(T) > 1 && threads > 8 && ROWS % (2 * THREADS / threads) == 0;
    return taller || threads / 2 >= SmemTile::VECS_PER_ROW ? threads_per_row(threads / 2) : threads;
  }
  static constexpr int THREADS_PER_ROW = threads_per_row(THREADS), THREAD_ROWS = THREADS / THREADS_PER_ROW;
  __device__ static int thread_row() { return THREAD_ROWS == 1 ? 0 : threadIdx.x / THREADS_PER_ROW; }
  __device__ static int thread_column() { return threadIdx.x % THREADS_PER_ROW * SmemTile::VEC_SIZE; }

  const T* base;
  i64 row_stride, column_stride;
  int rows, columns;
  // These describe this thread's first vector: its source, the rows and columns from there on, and its byte in a tile.
  const T* source;
  int rows_below, columns_right;
  u32 smem_offset;
};

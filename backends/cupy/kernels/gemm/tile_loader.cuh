// Fills tiles from a band of a matrix's rows, with the whole block.
//
// A thread keeps its place in the tile, so that its address is worked out once: in a kernel that does little with each
// byte, address arithmetic is what runs out first.
#pragma once
#include "common/tile.cuh"

template <class T, int ROWS, int COLUMNS, int COPY_BYTES, int THREADS> struct Feed {
  static_assert((THREADS & (THREADS - 1)) == 0, "places are joined bit by bit");
  using Target = Tile<T, ROWS, COLUMNS, COPY_BYTES>;

  // The band starts at `first_row` and has `rows` rows. A tile's other rows are left as they are: in a product they
  // touch only sums that nobody stores.
  __device__ Feed(View<const T, 2> matrix, i64 first_row, int rows, int columns)
      : band(matrix.data + first_row * matrix.stride[0]), row_stride(matrix.stride[0]),
        column_stride(COPY_BYTES ? 1 : matrix.stride[1]), rows(rows), columns(columns),
        mine(band + my_row() * row_stride + my_column() * column_stride), rows_below(rows - my_row()),
        columns_right(columns - my_column()), place(Target::place(my_row(), my_column())) {
    // Hides where these came from, or the compiler would save registers by working them out again for each tile.
    asm("" : "+l"(mine), "+r"(rows_below), "+r"(columns_right), "+r"(place));
  }

  // Starts copying the tile that begins at `column`.
  __device__ void fill(Target& tile, int column) const {
    constexpr int UNROLL = COPY_BYTES == 16 ? ROWS : 2;
    const T* from = mine + u32(column) * column_stride;
#pragma unroll UNROLL
    for (int r = 0; r < ROWS; r += DOWN, from += DOWN * row_stride) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += ACROSS * Target::RUN) {
        const bool inside = Target::RUNS_PER_ROW % ACROSS == 0 || my_column() < COLUMNS - c;
        if (inside && r < rows_below)
          tile.copy_run(Target::join(place, Target::place(r, c)), from + c * column_stride, c < columns_right - column);
      }
    }
  }

  // Asks L2 for the first tile; asking for more slows the kernel that is still running. A warp issues one
  // request at a time, so the rows are dealt out among warps.
  __device__ void prefetch_first(int column) const {
    const int row = lane() * (THREADS / 32) + warp();
    if (COPY_BYTES == 16 && row < rows && columns > column)
      prefetch(band + row * row_stride + column, smaller(columns - column, COLUMNS) * sizeof(T));
  }

 private:
  // The threads form a grid, DOWN by ACROSS, that is laid over the tile as often as it takes.
  __device__ static constexpr int across(int threads) {
    return threads % 2 == 0 && threads / 2 >= Target::RUNS_PER_ROW ? across(threads / 2) : threads;
  }
  static constexpr int ACROSS = across(THREADS), DOWN = THREADS / ACROSS;
  __device__ static int my_row() { return DOWN == 1 ? 0 : threadIdx.x / ACROSS; }
  __device__ static int my_column() { return threadIdx.x % ACROSS * Target::RUN; }

  const T* band;
  i64 row_stride, column_stride;
  int rows, columns;
  // From this thread's first run: its source, what is left of the band, and its byte in a tile.
  const T* mine;
  int rows_below, columns_right;
  u32 place;
};

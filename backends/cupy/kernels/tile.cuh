// A tile of a matrix in shared memory: copied from any strided source, and read as tensor-core fragments.
#pragma once
#include "memory.cuh"
#include "mma.cuh"

// It is copied in runs of COPY_BYTES, 16 or 4, where the source's rows are contiguous, and start and end on such a
// boundary. For any other source COPY_BYTES is 0, and a run is one element.
template <class T, int ROWS, int COLUMNS, int COPY_BYTES> struct Tile {
  static constexpr int PER_16_BYTES = 16 / sizeof(T);
  static constexpr int RUN = COPY_BYTES ? COPY_BYTES / sizeof(T) : 1, RUNS_PER_ROW = COLUMNS / RUN;

  // The padding puts 8 successive rows in different banks.
  alignas(16) T cells[ROWS][COLUMNS + PER_16_BYTES];

  // Starts copying one run. One that is not `live` becomes zero: it meets zeros in a product, and must not be NaN.
  __device__ static void copy_run(T* to, const T* from, bool live) {
    if constexpr (COPY_BYTES > 0)
      copy_async<COPY_BYTES>(to, from, live);
    else
      *to = live ? *from : T{};
  }

  // The `a` of one mma.
  __device__ Fragment<T> a_fragment(int row, int column) const { return fragment<2, false>(row, column); }

  // The `b` of two mmas that follow each other along the columns. A tile of fewer than 8 rows repeats them.
  __device__ Fragment<T> b_fragments(int row, int column) const { return fragment<1, false>(row, column); }

  // The `b` of two mmas that sum over 16 rows, for 8 columns each.
  __device__ Fragment<T> transposed_b_fragments(int row, int column) const { return fragment<2, true>(row, column); }

 private:
  // Four matrices, HEIGHT of them one below the other.
  template <int HEIGHT, bool TRANSPOSED> __device__ Fragment<T> fragment(int row, int column) const {
    constexpr int WRAP = smaller(ROWS, 8 * HEIGHT);
    Fragment<T> f;
    if constexpr (sizeof(T) < 4) {
      const T* start = &cells[row + lane() % WRAP][column + lane() / (8 * HEIGHT) * PER_16_BYTES];
      load_matrices<TRANSPOSED>(f.at[0].bits, f.at[1].bits, f.at[2].bits, f.at[3].bits, start);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = row + i % HEIGHT * 8, c = column + i / HEIGHT * 8, pair = 2 * member();
        if constexpr (TRANSPOSED)
          f.at[i] = {cells[r + pair][c + quad()], cells[r + pair + 1][c + quad()]};
        else
          f.at[i] = {cells[r + quad() % WRAP][c + pair], cells[r + quad() % WRAP][c + pair + 1]};
      }
    }
    return f;
  }
};

// A tile of a matrix in shared memory: copied from any strided source, and read as tensor-core fragments.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"

// It is copied in runs of COPY_BYTES, 16 or 4, where the source's rows are contiguous, and start and end on such a
// boundary. For any other source COPY_BYTES is 0, and a run is one element.
template <class T, int ROWS, int COLUMNS, int COPY_BYTES, int FETCH_BYTES = 0> struct Tile {
  static constexpr int PER_16_BYTES = 16 / sizeof(T);
  static constexpr int RUN = COPY_BYTES ? COPY_BYTES / sizeof(T) : 1, RUNS_PER_ROW = COLUMNS / RUN;

  // Within each 128 bytes, a row's 16-byte pieces are reordered by XOR with its number, which puts 8 successive rows in
  // different banks. Padding would too, but an asynchronous copy slows down when its line straddles two of ours.
  static constexpr u32 PITCH = 128 * ceil_div<u32>(COLUMNS * sizeof(T), 128), REORDERED_BITS = 0x70;
  alignas(128) u8 bytes[ROWS * PITCH];

  __device__ static constexpr u32 place(u32 row, u32 column) {
    return row * PITCH + (column * u32(sizeof(T)) ^ row % 8 * 16);
  }

  // place(r0 + r1, c0 + c1) from the places of the parts, which share no bit below 8 rows or 128 bytes. With one part
  // fixed for a thread and the other a constant, an address costs next to nothing.
  __device__ static constexpr u32 join(u32 varying, u32 constant) {
    return (varying ^ (constant & REORDERED_BITS)) + (constant & ~REORDERED_BITS);
  }

  // U is at most 16 bytes, and aligned.
  template <class U = T> __device__ const U& at(u32 place) const { return *reinterpret_cast<const U*>(bytes + place); }

  // Starts copying one run. One that is not `live` becomes zero: it meets zeros in a product, and must not be NaN.
  __device__ void copy_run(u32 place, const T* from, bool live) {
    T* to = reinterpret_cast<T*>(bytes + place);
    if constexpr (COPY_BYTES > 0)
      copy_async<COPY_BYTES, FETCH_BYTES>(to, from, live);
    else
      *to = live ? *from : T{};
  }

  // A fragment's row is a multiple of 8 and its column a multiple of its width.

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
      const u32 start = join(place(lane() % WRAP, lane() / (8 * HEIGHT) * PER_16_BYTES), place(row, column));
      load_matrices<TRANSPOSED>(f.at[0].bits, f.at[1].bits, f.at[2].bits, f.at[3].bits, bytes + start);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = row + i % HEIGHT * 8, c = column + i / HEIGHT * 8, pair = 2 * member();
        if constexpr (TRANSPOSED)
          f.at[i] = {at(place(r + pair, c + quad())), at(place(r + pair + 1, c + quad()))};
        else
          f.at[i] = at<Pack<T>>(place(r + quad() % WRAP, c + pair));
      }
    }
    return f;
  }
};

// A loader like `TileLoader`, whose tile's rows may come from anywhere in the matrix. The block's first THREADS threads
// run it. The matrix's rows are contiguous and start on 16 bytes.
#pragma once
#include "common/tile.cuh"

template <class T, int ROWS, int COLUMNS, int THREADS> struct GatherLoader {
  using SmemTile = Tile<T, ROWS, COLUMNS, 16>;

  // `source_of(row)` is the matrix's row for each of the tile's first `rows` rows. The others are left as they are.
  template <class SourceOf>
  __device__ GatherLoader(View<const T, 2> matrix, int rows, int columns, SourceOf source_of)
      : base(matrix.data), row_stride(matrix.stride[0]), columns(columns) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) sources[pass] = row_of(pass) < rows ? source_of(row_of(pass)) : -1;
  }

  // Starts copying the tile that begins at `column`.
  __device__ void load(SmemTile& tile, int column) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      if (const int from = column + column_of(pass); sources[pass] >= 0)
        cp_async_prefix(tile.bytes + SmemTile::offset(row_of(pass), column_of(pass)),
                        base + u32(sources[pass]) * row_stride + from,
                        clamp(columns - from, 0, SmemTile::VEC_SIZE) * sizeof(T));
  }

 private:
  static constexpr int VECS = SmemTile::VECS_PER_ROW, PASSES = ceil_div(ROWS * VECS, THREADS);
  __device__ static u32 vector_of(int pass) { return pass * THREADS + threadIdx.x % THREADS; }
  __device__ static int row_of(int pass) { return vector_of(pass) / VECS; }
  __device__ static int column_of(int pass) { return vector_of(pass) % VECS * SmemTile::VEC_SIZE; }

  const T* base;
  i64 row_stride;
  int columns, sources[PASSES];
};

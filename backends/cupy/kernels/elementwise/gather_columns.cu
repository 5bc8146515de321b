// The column gather for act-order weights: out[row, j] = x[row, order[j]], or zero where that is no column of x. Rows
// of `out` are padded to 16 bytes.
//
// A block takes ROWS rows, and VECS_PER_THREAD vectors of 16 bytes for each thread. If STAGED, it first copies the
// whole rows to shared memory, which serves scattered reads far faster than a cache does.
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"

constexpr int VEC_SIZE = 16 / sizeof(Element);

struct Arguments {
  View<const Element, 2> x;
  const u32* order;
  Element* out;
  i64 m, k, columns, column_blocks;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_columns(const Arguments args) {
  const i64 first_row = blockIdx.x / u32(args.column_blocks) * i64(ROWS);
  const int rows = minimum<i64>(args.m - first_row, ROWS);
  const int columns = args.columns, pitch = ceil_div(columns, VEC_SIZE) * VEC_SIZE;
  const int first_column = (blockIdx.x % u32(args.column_blocks) * VECS_PER_THREAD * THREADS + threadIdx.x) * VEC_SIZE;
  const u32 k = args.k;
  Element* staged = reinterpret_cast<Element*>(shared_memory);
  pdl_wait();

  for (int row = 0; STAGED && row < rows; ++row)
    for (int column = threadIdx.x * VEC_SIZE; column < k; column += THREADS * VEC_SIZE)
      cp_async<16>(staged + row * k + column, &args.x.at(first_row + row, column), true);
  cp_async_commit();

  // One load takes INDICES indices, which lie either all before the end of the order or all past it.
  using Indices = Vector<u32, INDICES>;
  Indices sources[VECS_PER_THREAD][VEC_SIZE / INDICES];
#pragma unroll
  for (int i = 0; i < VECS_PER_THREAD * VEC_SIZE; i += INDICES) {
    const int column = first_column + i / VEC_SIZE * THREADS * VEC_SIZE + i % VEC_SIZE;
    Indices& to = sources[i / VEC_SIZE][i % VEC_SIZE / INDICES];
    to = column < columns ? *reinterpret_cast<const Indices*>(args.order + column) : Indices{};
  }
  cp_async_wait<0>();
  __syncthreads();

  for (int row = 0; row < rows; ++row)
#pragma unroll
    for (int i = 0; i < VECS_PER_THREAD; ++i) {
      const int column = first_column + i * THREADS * VEC_SIZE;
      if (column >= columns) break;
      Vector<Element, VEC_SIZE> vector = {};
#pragma unroll
      for (int j = 0; j < VEC_SIZE; ++j)
        if (const u32 source = sources[i][j / INDICES].at[j % INDICES]; source < k)
          vector.at[j] = STAGED ? staged[row * k + source] : args.x.at(first_row + row, source);
      *reinterpret_cast<Vector<Element, VEC_SIZE>*>(args.out + (first_row + row) * pitch + column) = vector;
    }
}

// out[row, j] = x[row, order[j]], and zero where that is no column of x. Rows of `out` are padded to 16 bytes.
//
// A block takes ROWS rows, and HELD runs of 16 bytes for each thread. If STAGED, it first copies the rows whole to
// shared memory, which serves scattered reads far faster than a cache does.
#include "ptx/cp_async.cuh"

constexpr int RUN = 16 / sizeof(Element);

template <class T, int COUNT> struct alignas(smaller<int>(COUNT * sizeof(T), 16)) Several {
  T at[COUNT];
};

struct Arguments {
  View<const Element, 2> x;
  const u32* order;
  Element* out;
  i64 m, k, columns, parts;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_columns(const Arguments args) {
  const i64 first_row = blockIdx.x / u32(args.parts) * i64(ROWS);
  const int rows = smaller<i64>(args.m - first_row, ROWS), columns = args.columns, pitch = ceil_div(columns, RUN) * RUN;
  const int first_column = (blockIdx.x % u32(args.parts) * HELD * THREADS + threadIdx.x) * RUN;
  const u32 k = args.k;
  Element* staged = reinterpret_cast<Element*>(shared_memory);
  wait_for_previous_kernel();

  for (int row = 0; STAGED && row < rows; ++row)
    for (int column = threadIdx.x * RUN; column < k; column += THREADS * RUN)
      copy_async<16>(staged + row * k + column, &args.x.at(first_row + row, column), true);
  commit_copies();

  // INDICES are loaded at once, and all lie before the end of the order or all past it.
  using Indices = Several<u32, INDICES>;
  Indices sources[HELD][RUN / INDICES];
#pragma unroll
  for (int i = 0; i < HELD * RUN; i += INDICES) {
    const int column = first_column + i / RUN * THREADS * RUN + i % RUN;
    Indices& to = sources[i / RUN][i % RUN / INDICES];
    to = column < columns ? *reinterpret_cast<const Indices*>(args.order + column) : Indices{};
  }
  wait_for_copies<0>();
  __syncthreads();

  for (int row = 0; row < rows; ++row)
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int column = first_column + i * THREADS * RUN;
      if (column >= columns) break;
      Several<Element, RUN> run = {};
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        if (const u32 source = sources[i][j / INDICES].at[j % INDICES]; source < k)
          run.at[j] = STAGED ? staged[row * k + source] : args.x.at(first_row + row, source);
      *reinterpret_cast<Several<Element, RUN>*>(args.out + (first_row + row) * pitch + column) = run;
    }
}

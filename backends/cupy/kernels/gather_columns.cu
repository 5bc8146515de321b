// out[row, j] = x[row, order[j]], and zero where that is no column of x. Rows of `out` are padded to 16 bytes.
//
// A block takes ROWS rows and a part of the columns. If STAGED, it first copies the rows whole to shared memory, which
// serves scattered reads far faster than a cache does.
#include "memory.cuh"

constexpr int RUN = 16 / sizeof(Element);
struct alignas(16) Run {
  Element at[RUN];
};

struct Arguments {
  View<const Element, 2> x;
  const int* order;
  Element* out;
  i64 m, k, columns, parts;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_columns(const Arguments args) {
  const i64 first_row = blockIdx.x / u32(args.parts) * i64(ROWS);
  const int rows = smaller<i64>(args.m - first_row, ROWS), k = args.k, pitch = ceil_div<int>(args.columns, RUN) * RUN;
  Element* staged = reinterpret_cast<Element*>(shared_memory);
  wait_for_previous_kernel();
  if constexpr (STAGED) {
    for (int row = 0; row < rows; ++row)
      for (int column = threadIdx.x * RUN; column < k; column += THREADS * RUN)
        copy_async<16>(staged + row * k + column, &args.x.at(first_row + row, column), true);
    commit_copies();
  }

  const int stride = args.parts * THREADS * RUN, offset = threadIdx.x * RUN;
  for (int first = blockIdx.x % u32(args.parts) * THREADS * RUN; first < pitch; first += stride) {
    const int start = first + offset;
    u32 sources[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) sources[i] = start + i < args.columns ? args.order[start + i] : -1;
    if (STAGED && first < stride) wait_for_copies<0>(), __syncthreads();
    for (int row = 0; row < rows && start < pitch; ++row) {
      Run run = {};
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if (sources[i] < k) run.at[i] = STAGED ? staged[row * k + sources[i]] : args.x.at(first_row + row, sources[i]);
      *reinterpret_cast<Run*>(args.out + (first_row + row) * pitch + start) = run;
    }
  }
}

// TMA and wide cp.async copies need contiguous rows that start on 16 bytes. This copies a batch of matrices into such
// rows. Each thread gathers one vector of VEC_BYTES from Words, the widest loads that the source allows.
#include "ptx/pdl.cuh"

constexpr int VEC_SIZE = VEC_BYTES / sizeof(Word);
using Words = Vector<Word, VEC_SIZE>;

struct Arguments {
  View<const Word, 3> from;
  Words* to;
  i64 matrices, rows, words_per_row, vecs_per_row;
};

extern "C" __global__ void __launch_bounds__(THREADS) align_rows(const Arguments args) {
  // Reads are coalesced: adjacent lanes go along a row, or down a column if the source is TRANSPOSED.
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, inner = TRANSPOSED ? args.rows : args.vecs_per_row;
  const u64 outer = TRANSPOSED ? args.vecs_per_row : args.rows, rest = index / inner, matrix = rest / outer;
  const i64 row = TRANSPOSED ? index % inner : rest % outer, vector = TRANSPOSED ? rest % outer : index % inner;
  pdl_wait();
  if (matrix >= args.matrices) return;
  const Word* from = &args.from.at(matrix, row, vector * VEC_SIZE);
  const int valid = minimum<i64>(args.words_per_row - vector * VEC_SIZE, VEC_SIZE);
  Words words;
#pragma unroll
  for (int i = 0; i < VEC_SIZE; ++i) words.at[i] = i < valid ? from[i * args.from.stride[2]] : 0;
  args.to[(matrix * args.rows + row) * args.vecs_per_row + vector] = words;
}

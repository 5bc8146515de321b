// Copies a stack of matrices into rows that start on 16 bytes, for the copy engine. A thread makes one Piece.
#include "ptx/cp_async.cuh"

constexpr int UNITS = PIECE_BYTES / sizeof(Unit);
using Piece = Run<Unit, UNITS>;

struct Arguments {
  View<const Unit, 3> from;
  Piece* to;
  i64 matrices, rows, units, pieces;  // The last two are a row's.
};

extern "C" __global__ void __launch_bounds__(THREADS) align_rows(const Arguments args) {
  // Neighbouring lanes read neighbouring memory: along a row, or down a column if the source is TRANSPOSED.
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, inner = TRANSPOSED ? args.rows : args.pieces;
  const u64 outer = TRANSPOSED ? args.pieces : args.rows, line = index / inner, matrix = line / outer;
  const i64 row = TRANSPOSED ? index % inner : line % outer, piece = TRANSPOSED ? line % outer : index % inner;
  wait_for_previous_kernel();
  if (matrix >= args.matrices) return;
  const Unit* from = &args.from.at(matrix, row, piece * UNITS);
  const int live = smaller<i64>(args.units - piece * UNITS, UNITS);
  Piece made;
#pragma unroll
  for (int i = 0; i < UNITS; ++i) made.at[i] = i < live ? from[i * args.from.stride[2]] : 0;
  args.to[(matrix * args.rows + row) * args.pieces + piece] = made;
}

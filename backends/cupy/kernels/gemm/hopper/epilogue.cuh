// Epilogue: a warp stages its results in shared memory, and then stores them with TMA.
//
// A warp has 16 rows of a tile, or with SWAP_AB 16 columns, and stores them in subtiles of up to 128 bytes a row. TMA
// cannot stop at the end of a group, nor write rows that are not aligned to 16 bytes, so the warp copies those itself.
//
// The tensor cores are idle during an epilogue. So with DEFERRED_EPILOGUE the rounded results wait in registers, and
// are stored a subtile at a time during the next tile's mainloop.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

// An OutVector is as many results as one store instruction can take.
constexpr int VEC_SIZE = OUT_ALIGNED ? 16 / sizeof(Out) : 1;
using OutVector = Vector<Out, VEC_SIZE>;
// `at(row)` of this view is the first element of a row of the result.
using OutRows = View<Out, 1>;

class Epilogue {
  // A subtile takes WIDTH of the accumulator's LENGTH columns. In the result it is ROWS x COLUMNS.
  static constexpr int LENGTH = SWAP_AB ? TOKENS : OUTPUTS;
  static constexpr int WIDTH = minimum<int>(LENGTH & -LENGTH, 128 / sizeof(Out));
  static constexpr int SUBTILES = LENGTH / WIDTH, ROWS = SWAP_AB ? WIDTH : 16, COLUMNS = SWAP_AB ? 16 : WIDTH;
  static constexpr u32 ROW_BYTES = COLUMNS * sizeof(Out);

 public:
  // Staging is double-buffered: the warp fills one buffer while TMA reads the other.
  struct alignas(8 * ROW_BYTES) StagingBuffers {
    u8 bytes[2][ROWS * ROW_BYTES];
  };

  __device__ Epilogue(StagingBuffers& staging, const TensorMap& map, const OutRows& out, int n)
      : staging(staging), map(map), out(out), n(n) {}

  __device__ ~Epilogue() {
    flush();
    tma_store_wait<0>();
  }

  // `values(column, lower)` returns this lane's pair of results in the accumulator's 8 columns from `column`, in row
  // `quad_id + 8 * lower`. A narrower accumulator has only USED columns.
  template <int USED = LENGTH, class Values>
  __device__ void store(Values values, int first_row, int rows, int first_column) {
    static_assert(USED == LENGTH || (SWAP_AB && !DEFERRED_EPILOGUE), "only `rows` keeps the rest from being stored");
    flush();
    target = {first_row, rows, first_column};
    stored = 0;
#pragma unroll
    for (int s = 0; s < ceil_div(USED, WIDTH); ++s) {
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) {
        const int column = s * WIDTH + i / 2 * 8;
        subtiles[s][i / 4][i % 4] = column < USED ? values(column, i % 2) : Pack<Out>{};
      }
      if (!DEFERRED_EPILOGUE) store_subtile([&](u8* buffer) { stage(buffer, subtiles[s]); });
    }
  }

  // Stores the next deferred subtile, if there is one.
  __device__ void store_one_deferred() {
    if (!DEFERRED_EPILOGUE || stored == SUBTILES) return;
    store_subtile([&](u8* buffer) {
      // Given `s == stored`, the compiler would index by `stored`, and so move the registers to local memory.
#pragma unroll
      for (int s = 0; s < SUBTILES; ++s)
        if (1 << stored >> s & 1) stage(buffer, subtiles[s]);
    });
  }

 private:
  // For each 16 columns a subtile has four matrices of 8 x 8: two down, then two across.
  template <class T> using Subtile = Pack<T>[WIDTH / 16][4];

  __device__ void flush() {
#pragma unroll 1
    while (DEFERRED_EPILOGUE && stored < SUBTILES) store_one_deferred();
  }

  template <class Fill> __device__ void store_subtile(Fill fill) {
    u8* buffer = staging.bytes[buffer_index ^= 1];
    tma_store_wait<1>();
    __syncwarp();
    fill(buffer);
    if (OUT_ALIGNED && target.rows >= ROWS) {
      fence_proxy_async();
      __syncwarp();
      if (elect_one_sync()) map.store(buffer, target.row, target.column);
    } else {
      __syncwarp();
      store_predicated(buffer);
    }
    tma_store_commit();
    ++stored;
    if (SWAP_AB)
      target.row += WIDTH, target.rows -= WIDTH;
    else
      target.column += WIDTH;
  }

  // TMA's swizzle XORs the index of each 16 bytes in a row with the number of the 128 bytes that hold them.
  __device__ static u32 offset(u32 row, u32 column) {
    return row * ROW_BYTES + (column * u32(sizeof(Out)) ^ row * ROW_BYTES / 128 * 16 % ROW_BYTES);
  }

  __device__ static void stage(u8* buffer, const Subtile<float>& subtile) {
    static_assert(sizeof(Out) == 2 || !SWAP_AB);
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      u8* pair = buffer + offset(quad_id() + i % 2 * 8, i / 2 * 8 + 2 * lane_in_quad());
      *reinterpret_cast<Pack<float>*>(pair) = subtile[i / 4][i % 4];
    }
  }

  template <class T> __device__ static void stage(u8* buffer, const Subtile<T>& subtile) {
#pragma unroll
    for (int i = 0; i < WIDTH / 16; ++i) {
      const u32 down = lane_id() & 8, across = 16 * i + lane_id() / 16 * 8, row = lane_id() % 8;
      stmatrix_x4<SWAP_AB>(buffer + (SWAP_AB ? offset(across + row, down) : offset(down + row, across)),
                           subtile[i][0].bits, subtile[i][1].bits, subtile[i][2].bits, subtile[i][3].bits);
    }
  }

  // Copies a staged subtile to the result with ordinary stores, where TMA cannot.
  __device__ void store_predicated(const u8* buffer) const {
#pragma unroll 1
    for (int i = lane_id() * VEC_SIZE; i < minimum(target.rows, ROWS) * COLUMNS; i += 32 * VEC_SIZE) {
      const int row = u32(i) / COLUMNS, column = u32(i) % COLUMNS;
      if (target.column + column < n)
        *reinterpret_cast<OutVector*>(&out.at(target.row + row) + target.column + column) =
            *reinterpret_cast<const OutVector*>(buffer + offset(row, column));
    }
  }

  StagingBuffers& staging;
  const TensorMap& map;
  const OutRows& out;
  int n, buffer_index = 0, stored = SUBTILES;
  // The next subtile goes to this row and column, from which `rows` rows may be written.
  struct {
    int row, rows, column;
  } target = {};
  Subtile<Out> subtiles[SUBTILES] = {};
};

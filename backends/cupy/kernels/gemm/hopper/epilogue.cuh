// A warp's way to the result for its part of a tile: 16 rows, or 16 columns if its sums are TRANSPOSED.
//
// Values pass through shared memory in parcels of up to 128 bytes a row, and the copy engine takes them from there. It
// cannot stop at the end of a group, nor write rows that are not aligned to 16 bytes: those the warp copies itself.
//
// The tensor cores are idle while a tile is finished. So if DEFERRED, the rounded values wait in registers, and are
// posted a parcel at a time while the next tile is multiplied.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/tma.cuh"

// The reverse of `load_matrices`.
template <bool TRANSPOSE> __device__ void store_matrices(void* row, u32 m0, u32 m1, u32 m2, u32 m3) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

// As many results as one store can take.
constexpr int RUN = OUT_ALIGNED ? 16 / sizeof(Out) : 1;
using OutRun = Run<Out, RUN>;
// Where each row of the result starts.
using Results = View<Out, 1>;

class Outbox {
  // A parcel takes WIDTH of the sums' columns. In the result that is ROWS x COLUMNS.
  static constexpr int LENGTH = TRANSPOSED ? TOKENS : OUTPUTS;
  static constexpr int WIDTH = smaller<int>(LENGTH & -LENGTH, 128 / sizeof(Out));
  static constexpr int PARCELS = LENGTH / WIDTH, ROWS = TRANSPOSED ? WIDTH : 16, COLUMNS = TRANSPOSED ? 16 : WIDTH;
  static constexpr u32 ROW_BYTES = COLUMNS * sizeof(Out);

 public:
  // One is filled while the other leaves.
  struct alignas(8 * ROW_BYTES) Trays {
    u8 bytes[2][ROWS * ROW_BYTES];
  };

  __device__ Outbox(Trays& trays, const TensorMap& map, const Results& out, int n)
      : trays(trays), map(map), out(out), n(n) {}

  __device__ ~Outbox() {
    post_the_rest();
    wait_for_stores<0>();
  }

  // `values(column, lower)` is this lane's pair in the sums' 8 columns from `column`, in row `quad + 8 * lower`.
  template <class Values> __device__ void send(Values values, int first_row, int rows, int first_column) {
    post_the_rest();
    address = {first_row, rows, first_column};
    posted = 0;
#pragma unroll
    for (int p = 0; p < PARCELS; ++p) {
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) parcels[p][i / 4][i % 4] = values(p * WIDTH + i / 2 * 8, i % 2);
      if (!DEFERRED) post([&](u8* tray) { write(tray, parcels[p]); });
    }
  }

  __device__ void post_one() {
    if (!DEFERRED || posted == PARCELS) return;
    post([&](u8* tray) {
      // Given `p == posted`, the compiler would index by `posted`, and move the registers to local memory.
#pragma unroll
      for (int p = 0; p < PARCELS; ++p)
        if (1 << posted >> p & 1) write(tray, parcels[p]);
    });
  }

 private:
  // For each 16 columns, four matrices of 8 x 8: two down, then two across.
  template <class T> using Parcel = Pack<T>[WIDTH / 16][4];

  __device__ void post_the_rest() {
#pragma unroll 1
    while (DEFERRED && posted < PARCELS) post_one();
  }

  template <class Fill> __device__ void post(Fill fill) {
    u8* tray = trays.bytes[next_tray ^= 1];
    wait_for_stores<1>();
    __syncwarp();
    fill(tray);
    if (OUT_ALIGNED && address.rows >= ROWS) {
      show_to_copy_engine();
      __syncwarp();
      if (elected()) map.store(tray, address.row, address.column);
    } else {
      __syncwarp();
      copy(tray);
    }
    commit_stores();
    ++posted;
    if (TRANSPOSED)
      address.row += WIDTH, address.rows -= WIDTH;
    else
      address.column += WIDTH;
  }

  // The copy engine's order: 16-byte pieces change places by XOR with the number of their 128-byte line.
  __device__ static u32 place(u32 row, u32 column) {
    return row * ROW_BYTES + (column * u32(sizeof(Out)) ^ row * ROW_BYTES / 128 * 16 % ROW_BYTES);
  }

  __device__ static void write(u8* tray, const Parcel<float>& parcel) {
    static_assert(sizeof(Out) == 2 || !TRANSPOSED);
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      u8* pair = tray + place(quad() + i % 2 * 8, i / 2 * 8 + 2 * member());
      *reinterpret_cast<Pack<float>*>(pair) = parcel[i / 4][i % 4];
    }
  }

  template <class T> __device__ static void write(u8* tray, const Parcel<T>& parcel) {
#pragma unroll
    for (int i = 0; i < WIDTH / 16; ++i) {
      const u32 down = lane() & 8, across = 16 * i + lane() / 16 * 8, line = lane() % 8;
      store_matrices<TRANSPOSED>(tray + (TRANSPOSED ? place(across + line, down) : place(down + line, across)),
                                 parcel[i][0].bits, parcel[i][1].bits, parcel[i][2].bits, parcel[i][3].bits);
    }
  }

  __device__ void copy(const u8* tray) const {
#pragma unroll 1
    for (int i = lane() * RUN; i < smaller(address.rows, ROWS) * COLUMNS; i += 32 * RUN) {
      const int row = u32(i) / COLUMNS, column = u32(i) % COLUMNS;
      if (address.column + column < n)
        *reinterpret_cast<OutRun*>(&out.at(address.row + row) + address.column + column) =
            *reinterpret_cast<const OutRun*>(tray + place(row, column));
    }
  }

  Trays& trays;
  const TensorMap& map;
  const Results& out;
  int n, next_tray = 0, posted = PARCELS;
  struct {
    int row, rows, column;
  } address = {};
  Parcel<Out> parcels[PARCELS] = {};
};

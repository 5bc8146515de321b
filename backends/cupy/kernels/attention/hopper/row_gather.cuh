// The producer warpgroup's gather of rows that may lie anywhere into an `OperandTile`. Each warp copies a run of a
// quarter of the rows, and eight lanes copy a row.
#pragma once
#include "attention/hopper/operand_tile.cuh"
#include "ptx/convert.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mbarrier.cuh"

// Converts eight 8-bit numbers to wgmma's operand type. Every one is exact in both 16-bit types.
template <class T> __device__ uint4 to_operands(uint2 codes) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 halves = to_half2(Pack<T>{i < 2 ? codes.x : codes.y}, i % 2).bits;
    const u32 low = __float_as_uint(unpack<Half>(halves, 0)), high = __float_as_uint(unpack<Half>(halves, 1));
    words[i] = IS_FP16<Out> ? halves : __byte_perm(low, high, 0x7632);
  }
  return {words[0], words[1], words[2], words[3]};
}

// Returns zeros unless `valid`. The load is predicated, as a branch would make each load wait for the one before it.
__device__ inline uint2 load_8_bytes(const void* from, bool valid) {
  uint2 words = {0, 0};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(words.x), "+r"(words.y) : "l"(from), "r"(u32(valid)));
  return words;
}

// It copies HEIGHT rows of COLUMNS numbers, and pads them with zeros. `source_of(row)` gives one of this warp's rows,
// or null for zeros. ALIGNED rows are contiguous, and start and end on 16 bytes.
template <class T, int HEIGHT, int COLUMNS, bool ALIGNED> class RowGather {
 public:
  // Aligned 8-bit rows start loading into registers at once, while the tile may still be in use.
  template <class SourceOf> __device__ explicit RowGather(SourceOf source_of) {
    if constexpr (IN_REGISTERS)
      for_each_vector(source_of, [&](int pass, int block, const T* row, int column) {
        codes[pass][block] = load_8_bytes(row + column, is_valid(row, block));
      });
  }

  // Fills the tile's blocks from `first_block` on, and arrives on `full` when they are written.
  template <int WIDTH, class SourceOf>
  __device__ void store(OperandTile<HEIGHT, WIDTH>& tile, int first_block, Mbarrier& full, i64 column_stride,
                        SourceOf source_of) const {
    // The swizzle repeats after two passes, so two addresses and constant offsets reach every place.
    auto place_of = [&](int pass, int block) {
      u8* first = tile.vector_at(first_block, warp_id() * (HEIGHT / 4) + row_of(pass % 2), lane_id() % 8);
      return reinterpret_cast<uint4*>(first + block * tile.BLOCK_BYTES + pass / 2 * 1024);
    };
    if constexpr (IN_REGISTERS) {
#pragma unroll
      for (int i = 0; i < PASSES * BLOCKS; ++i)
        *place_of(i / BLOCKS, i % BLOCKS) = to_operands<T>(codes[i / BLOCKS][i % BLOCKS]);
      full.arrive();
    } else if constexpr (ALIGNED) {
      for_each_vector(source_of, [&](int pass, int block, const T* row, int column) {
        cp_async<16, 128>(place_of(pass, block), row + column, is_valid(row, block));
      });
      full.cp_async_arrive();
    } else {
      for_each_vector(source_of, [&](int pass, int block, const T* row, int column) {
        Vector<T, 8> vector;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          vector.at[i] = row && column + i < COLUMNS ? row[(column + i) * column_stride] : T{};
        if constexpr (sizeof(T) == 1)
          *place_of(pass, block) = to_operands<T>(reinterpret_cast<const uint2&>(vector));
        else
          *place_of(pass, block) = reinterpret_cast<const uint4&>(vector);
      });
      full.arrive();
    }
  }

 private:
  static constexpr int BLOCKS = ceil_div(COLUMNS, 64), PASSES = HEIGHT / 16;
  static constexpr bool IN_REGISTERS = ALIGNED && sizeof(T) == 1;

  __device__ static int row_of(int pass) { return 4 * pass + lane_id() / 8; }
  __device__ static int column_of(int block) { return 64 * block + lane_id() % 8 * 8; }

  __device__ static bool is_valid(const T* row, int block) {
    return row && (64 * block + 64 <= COLUMNS || column_of(block) < COLUMNS);
  }

  template <class SourceOf, class Copy> __device__ static void for_each_vector(SourceOf source_of, Copy copy) {
#pragma unroll(ALIGNED ? PASSES : 1)
    for (int pass = 0; pass < PASSES; ++pass) {
      const T* row = source_of(row_of(pass));
#pragma unroll(ALIGNED ? BLOCKS : 1)
      for (int block = 0; block < BLOCKS; ++block) copy(pass, block, row, column_of(block));
    }
  }

  uint2 codes[IN_REGISTERS ? PASSES : 1][BLOCKS];
};

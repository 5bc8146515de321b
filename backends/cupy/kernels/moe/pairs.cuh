// The routing of a mixture of experts, as its kernels see it.
//
// A pair is one of a token's TOP_K places, numbered token * TOP_K + place. It has a row in each buffer between the
// kernels. If SORTED, sort_pairs.cu gives each expert's pairs adjacent rows, and cuts those into tiles. Otherwise a
// pair's row is its own number, and each pair is a tile.
//
// A kernel may read the routing EARLY, before its `pdl_wait`, if a GEMM of the same layer runs before it. It then
// starts only once that GEMM has waited, and so the routing is complete. Such a load bypasses L1, which may be stale.
#pragma once
#include "ptx/pdl.cuh"

// These are some rows that have one expert.
struct alignas(16) TokenTile {
  int expert, first_row, rows;
};

struct Pairs {
  View<const Id, 2> ids;
  i64 count, experts;  // The launcher keeps both small enough for int.
  int *pair_of_row, *row_of_pair, *tile_count;
  TokenTile* tiles;

  // Returns a pair's expert, or -1 if its id is out of range and so the pair is skipped.
  template <bool EARLY = false> __device__ int expert(u32 pair) const {
    const Id id = load_index<EARLY>(ids.at(pair / TOP_K, pair % TOP_K));
    return 0 <= id && id < experts ? id : -1;
  }

  __device__ u32 pair(int row) const { return SORTED ? pair_of_row[row] : row; }

  // Returns a pair's row, or -1 if it is skipped.
  template <bool EARLY = false> __device__ int row(u32 pair) const {
    return SORTED ? load_index<EARLY>(row_of_pair[pair]) : expert<EARLY>(pair) < 0 ? -1 : pair;
  }

  // The grid allows for the most tiles that any routing could need. A tile that this one does not need has no rows.
  template <bool EARLY = false> __device__ TokenTile tile(int index) const {
    if constexpr (SORTED) {
      const int4 found = load_index<EARLY>(reinterpret_cast<const int4*>(tiles)[index]);
      return {found.x, found.y, index < load_index<EARLY>(*tile_count) ? found.z : 0};
    }
    const int chosen = expert<EARLY>(index);
    return {chosen, index, chosen >= 0};
  }
};

// Decode attention with the rotary embedding and the KV cache write as its prologue.
//
// No block waits for another, so a query tile itself writes all that it reads: each split rotates the tile's queries
// into the workspace, and the last split stores the new key and value. Tiles that share these write the same bytes.
#include "attention/decode.cuh"
#include "elementwise/rotary.cuh"

struct FusedArguments {
  Rotation rotation;
  Arguments attention;  // Its query is the rotation's `out`.
};

__device__ void rotate_and_cache(const Rotation& rotation, const TileCoord& coord, const KvSplit& split) {
  constexpr int WARP_ROWS = ceil_div(minimum(ROWS, GQA_RATIO), TILE_WARPS);
  const CacheWrite& write = rotation.write;
  const u32 warp = warp_id() % TILE_WARPS, token = split.sequence;
  auto row = [&](int i) { return warp + i * TILE_WARPS; };

  // Every warp loads everything before it stores, with no branch, so that it waits for memory only once.
  const i64 slot = write.slots.at(token);
  const Head key = rotation.key(token, coord.kv_head), value = write.value(token, coord.kv_head);
  Head queries[WARP_ROWS];
#pragma unroll
  for (int i = 0; i < WARP_ROWS; ++i) queries[i] = rotation.query(token, coord.head(row(i)));
#pragma unroll
  for (int i = 0; i < WARP_ROWS; ++i)
    if (row(i) < coord.rows) rotation.store_query(queries[i], token, coord.head(row(i)));
  if (split.index == split.num_splits - 1) {
    if (warp == TILE_WARPS - 1) write.store_key(key, slot, coord.kv_head);
    if (warp == maximum(TILE_WARPS - 2, 0)) write.store_value(value, slot, coord.kv_head);
  }
  sync_tile_warps();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    rotate_and_attend(const __grid_constant__ FusedArguments args) {
  decode(args.attention,
         [&](const TileCoord& coord, const KvSplit& split) { rotate_and_cache(args.rotation, coord, split); });
}

// Decode attention over a cache that already holds the new tokens.
#include "attention/decode.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) attention_decode(const __grid_constant__ Arguments args) {
  decode(args, [](const TileCoord&, const KvSplit&) {});
}

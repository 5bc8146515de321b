// The router's GEMM fused with top-k routing, for batches at which both are bound by latency.
//
// A cluster has TOKENS tokens, and its blocks split K. They reduce their partial logits through distributed shared
// memory, so that token t ends in warp t / CLUSTER of block t % CLUSTER, which routes it. The operands go straight from
// L2 into mma fragments, as the kernel is too short for a pipeline. Their rows are contiguous and start on 16 bytes.
#include "common/dsmem_buffer.cuh"
#include "moe/top_k.cuh"
#include "ptx/mma.cuh"

struct Arguments {
  View<const In, 2> tokens, router;
  View<const In, 1> router_bias;
  i64 k;
  Routing routing;
};

constexpr int TOKENS = CLUSTER * ROUTING_WARPS, TOKEN_TILES = TOKENS / 8, ROWS = 16 * ceil_div(EXPERTS, 16);
constexpr int WARPS = ROW_WARPS * K_WARPS;
// A chunk is the four `Packs` that a quad loads from a row. A warp loads BATCH chunks at once, to overlap latencies.
constexpr int CHUNK = 4, BATCH = TOKEN_TILES > 2 ? 2 : 4;

// The launcher computes its size.
struct SharedStorage {
  alignas(16) float partials[K_WARPS][TOKENS][ROWS + 4];
  DsmemBuffer<float[ROUTING_WARPS][ROWS]> split_k;
};

// A lane loads eight adjacent columns. That permutes K, which is harmless as both operands are permuted alike.
using Packs = Vector<Pack<In>, 4>;

// Returns this lane's row of the eight from `first`. Past the end of the matrix it is the last row.
__device__ inline const Packs* row_of(View<const In, 2> matrix, i64 first, i64 rows) {
  return reinterpret_cast<const Packs*>(matrix.data + minimum(first + quad_id(), rows - 1) * matrix.stride[0]);
}

// Multiplies 16 of the router's rows by the cluster's tokens, over this warp's chunks of K.
__device__ void multiply_tile(SharedStorage& shared, const Arguments& args, int first_row, i64 first_token) {
  constexpr int STRIDE = CHUNK * K_WARPS * CLUSTER;
  const int slice = warp_id() / ROW_WARPS, length = args.k / 8;
  const Packs* rows[2 + TOKEN_TILES] = {row_of(args.router, first_row, EXPERTS),
                                        row_of(args.router, first_row + 8, EXPERTS)};
#pragma unroll
  for (int j = 0; j < TOKEN_TILES; ++j) rows[2 + j] = row_of(args.tokens, first_token + 8 * j, args.routing.tokens);
  float acc[TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int start = CHUNK * (K_WARPS * block_rank_in_cluster() + slice); start < length; start += BATCH * STRIDE) {
    Packs loaded[BATCH][2 + TOKEN_TILES] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
#pragma unroll
      for (int j = 0; j < 2 + TOKEN_TILES; ++j)
        if (const int index = start + lane_in_quad() + i * STRIDE; index < length) loaded[i][j] = rows[j][index];
    __syncwarp();  // This keeps the compiler from delaying some loads until after the first mmas.
#pragma unroll
    for (int step = 0; step < 2 * BATCH; ++step) {
      const Packs* chunk = loaded[step / 2];
      const int p = step % 2 * 2;
      const Fragment<In> a{{chunk[0].at[p], chunk[1].at[p], chunk[0].at[p + 1], chunk[1].at[p + 1]}};
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j) mma(acc[j], a, chunk[2 + j].at[p], chunk[2 + j].at[p + 1]);
    }
  }
#pragma unroll
  for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
    for (int e = 0; e < 4; ++e)
      shared.partials[slice][8 * j + 2 * lane_in_quad() + e % 2][first_row + quad_id() + e / 2 * 8] = acc[j][e];
}

// Reduces across this block's warps, and sends each token's partial logits to the block that routes it.
__device__ void send_partials(SharedStorage& shared) {
  for (u32 i = 4 * threadIdx.x; i < TOKENS * ROWS; i += 4 * 32 * WARPS) {
    const u32 token = i / ROWS, row = i % ROWS;
    float4 sum = {};
#pragma unroll
    for (int slice = 0; slice < K_WARPS; ++slice) {
      const float4 part = reinterpret_cast<const float4&>(shared.partials[slice][token][row]);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const float4& to = reinterpret_cast<float4&>(shared.split_k.own_slot()[token / CLUSTER][row]);
    shared.split_k.send(token % CLUSTER, to, sum);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) linear_route(const __grid_constant__ Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  for (i64 row = i64(blockIdx.x) * WARPS + warp_id(); lane_id() == 0 && row < EXPERTS; row += i64(gridDim.x) * WARPS)
    prefetch_l2_bulk(&args.router.at(row, 0), args.k * sizeof(In));
  if (warp_id() == 0) ExpertValues::prefetch(args.router_bias), ExpertValues::prefetch(args.routing.bias);
  if (threadIdx.x == 0) shared.split_k.init();
  fence_barrier_init_and_sync();
  pdl_wait();

  const i64 first_token = i64(blockIdx.x / CLUSTER) * TOKENS;
  for (int row = 16 * (warp_id() % ROW_WARPS); row < ROWS; row += 16 * ROW_WARPS)
    multiply_tile(shared, args, row, first_token);
  __syncthreads();
  send_partials(shared);
  if (warp_id() >= ROUTING_WARPS) return;

  ExpertValues logits(args.router_bias);
  const ExpertValues biases(args.routing.bias);
  shared.split_k.wait(threadIdx.x == 0);
  const i64 token = first_token + CLUSTER * warp_id() + block_rank_in_cluster();
  if (token >= args.routing.tokens) return;
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot) {
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) sum += shared.split_k.from[rank][warp_id()][ExpertValues::index(slot)];
    logits.at[slot] = to_float(from_float<In>(sum + logits.at[slot]));
  }
  route_token(args.routing, token, logits, biases);
}

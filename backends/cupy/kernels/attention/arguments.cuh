// `AttentionDecode` of infiniops/ops/attention_decode.py, and who takes which of its rows.
//
// A row is one head of one query token. A crew, CREW warps of a block, takes up to ROWS rows that share a KV head, so
// that the cache is read once. A team has enough crews for all the rows of a sequence.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/cp_async.cuh"

constexpr int WIDTH = 32 * ceil_div(HEAD_DIM, 32), ROWS = 8 * ROW_TILES;

// One row's attention over some of its keys.
struct alignas(16) Part {
  float mean[WIDTH];
  // log2 of the sum of exponentials. All of a row's threads read it, and merge.cuh works in place: a level has its own.
  float log_weight[4];
};

struct Arguments {
  View<const Query, 4> query;
  View<const Cached, 4> keys, values;
  View<const KeyScale, 3> key_scales;
  View<const ValueScale, 3> value_scales;
  View<const Length, 1> lengths;
  View<const Page, 2> table;
  View<const Sink, 1> sinks;
  View<const Slope, 1> slopes;
  Out* out;
  float* lse;
  i64 batch, tokens, kv_heads, pages, capacity, reach, window, teams, team_size;
  i64 share_numerator, share_denominator;  // How much of all the work a team takes.
  double scale, softcap, v_factor;
  Part* parts;  // Scratch: [team_size, 2 teams, ROWS], and then the counters.

  // [team_size, teams].
  __device__ u64* counters() const { return reinterpret_cast<u64*>(parts + u32(team_size) * u32(teams) * 2 * ROWS); }
};

// A crew's place. Neighbouring crews take neighbouring heads, which lie side by side in a page.
struct Seat {
  u32 team, place, kv_head, first_row, rows;

  __device__ explicit Seat(const Arguments& args) {
    // The shuffle tells the compiler that a warp's lanes agree on all that follows from this.
    const u32 crew = __shfl_sync(WHOLE_WARP, (blockIdx.x * WARPS + warp()) / CREW, 0);
    const u32 team_size = args.team_size, kv_heads = args.kv_heads;
    team = crew / team_size;
    place = crew % team_size;
    kv_head = place % kv_heads;
    first_row = place / kv_heads * ROWS;
    rows = smaller<u32>(args.tokens * RATIO - first_row, ROWS);
  }

  __device__ u32 token(int row) const { return (first_row + row) / RATIO; }
  __device__ u32 head(int row) const { return kv_head * RATIO + (first_row + row) % RATIO; }
};

__device__ inline u32 thread_in_crew() { return threadIdx.x % (32 * CREW); }

__device__ inline void sync_crew() {
  if constexpr (CREW == 1)
    __syncwarp();
  else
    sync_threads<32 * CREW>(CREW == WARPS ? 0 : warp() / CREW);
}

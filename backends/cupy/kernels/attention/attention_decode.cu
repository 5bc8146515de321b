// Decode attention in one launch. shares.cuh says which keys of which sequences each team takes. A crew's warps take
// turns at the chunks, each through a ring of its own, and meet only when a stretch ends: see merge.cuh.
#include "attention/online_softmax.cuh"
#include "attention/stream_k.cuh"

struct WarpMemory {
  union {
    Chunk ring[STAGES];
    Part parts[ROWS];
  };
  bool verdict;
};

// While the previous kernel runs. Lengths and pages seldom change at the last moment; if they do, only this is lost.
__device__ void prefetch_first_chunks(const Arguments& args, const Seat& seat) {
  const Stretch stretch = Share<true>(args, seat.team).first();
  if (!stretch.parts) return;
  ChunkReader<true> reader(args, seat.kv_head, stretch);
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) reader.prefetch_chunk();
}

__device__ void attend(const Arguments& args, const Seat& seat, const Stretch& stretch, WarpMemory* crew) {
  WarpMemory& mine = crew[warp() % CREW];
  const Merger merger(args, seat, stretch);
  ChunkReader<false> reader(args, seat.kv_head, stretch);
  OnlineSoftmax softmax(args, seat, stretch);
#pragma unroll 1
  for (Chunk& chunk : mine.ring) reader.start_copying(chunk);
  int stage = 0;
#pragma unroll 1
  for (Count key = first_key_of_warp(stretch); key < stretch.end_key; key += CREW * KEYS) {
    if (reader.has_ended()) merger.prefetch();
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    softmax.add(mine.ring[stage], key);
    __syncwarp();
    reader.start_copying(mine.ring[stage]);
    stage = (stage + 1) % STAGES;
  }
  softmax.finish(mine.parts);
  merger.run(crew->parts, sizeof(WarpMemory), crew->verdict);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) attention_decode(const __grid_constant__ Arguments args) {
  WarpMemory* crew = shared_as<WarpMemory[WARPS]>() + warp() / CREW * CREW;
  const Seat seat(args);
  if (PREFETCHES) prefetch_first_chunks(args, seat);
  wait_for_previous_kernel();
  Share<false> share(args, seat.team);
  for (Stretch stretch = share.first(); stretch.parts; stretch = share.next()) attend(args, seat, stretch, crew);
}

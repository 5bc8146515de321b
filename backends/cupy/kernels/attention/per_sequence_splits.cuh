// Giving each of a few sequences teams of its own.
//
//   sequences  | 0 . . . . . . . . . . . . . . | 1 . | 2 . . . . . . . . |
//   teams      |    0     |    1     |    2    |  3  |    4    |    5    |  6 is idle
//
// A team that goes on to a second sequence waits for memory again and merges again. Over short contexts that takes
// longer than the few more rounds of chunks that this needs, compared with the equal shares of shares.cuh.
#pragma once
#include "attention/kv_split.cuh"

// How many teams this lane's sequence needs: none past the batch. False if the teams are too few.
__device__ inline bool count_own_teams(const Arguments& args, Count chunks, u32& needed) {
  constexpr u32 TRIES = 5, HALF_ROUND = ceil_div(CREW, 2);
  const u32 teams = args.teams;
  // Chunks to a team: about an equal share at first, then more at each try.
  Count most = larger<Count>(ceil_div<Count>(sum_of_warp(chunks), teams * HALF_ROUND) * HALF_ROUND, CREW);
#pragma unroll 1
  for (u32 tried = 0; tried < TRIES; ++tried, most += HALF_ROUND) {
    needed = chunks <= SHORT ? lane() < u32(args.batch) : ceil_div(chunks, most);
    if (ONE_SEQUENCE || sum_of_warp(needed) <= teams) return true;
  }
  return false;
}

// Finds a team's only stretch, unless the teams are too few; all teams agree on which. Lane i follows sequence i.
template <bool EARLY> __device__ bool find_only_stretch(const Arguments& args, u32 team, Stretch& stretch) {
  const u32 batch = args.batch;
  const Count length = lane() < batch ? read_length<EARLY>(args, lane()) : 0;
  u32 needed;
  if (!count_own_teams(args, count_chunks(args, length), needed)) return false;
  const u32 first_team = ONE_SEQUENCE ? 0 : running_sum(needed) - needed;
  const u32 sequence = ONE_SEQUENCE ? 0 : __popc(__ballot_sync(WHOLE_WARP, first_team + needed <= team)) % 32;
  const u32 part = team - __shfl_sync(WHOLE_WARP, first_team, sequence);
  const u32 parts = __shfl_sync(WHOLE_WARP, needed, sequence);
  if (part >= parts) return true;  // An idle team, which has come round to sequence 0.
  const Count keys = __shfl_sync(WHOLE_WARP, length, sequence);
  const Count each = ceil_div<Count>(count_chunks(args, keys), parts) * KEYS;
  const Count first_key = oldest_key(args, keys) + part * each;
  stretch = {sequence, part, parts, keys, first_key, smaller(first_key + each, keys)};
  return true;
}

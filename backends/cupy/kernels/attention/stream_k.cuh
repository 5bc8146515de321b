// Dealing the work out evenly, whatever the lengths, with no help from the host.
//
// The sequences lie end to end on a line: one unit for starting each, then one for each chunk of KEYS keys in reach.
// Every team takes an equal share of the line, and works out its own from the lengths.
//
//   sequences  | 0 . . . . . . . . . . . . | 1 . | 2 . . . | 3 | 4 . . . . |
//   teams      |     0     |     1     |     2     |     3     |     4     |
//
// A short sequence goes whole to the team that holds its middle, and a long one is not cut near its ends.
#pragma once
#include "attention/per_sequence_splits.cuh"

template <bool EARLY> class Share {
 public:
  __device__ Share(const Arguments& args, u32 team) : args(args), team(team) {}

  __device__ Stretch first() {
    if (Stretch only = {}; FEW_SEQUENCES && find_only_stretch<EARLY>(args, team, only)) return only;
    find_on_line();
    return next();
  }

  __device__ Stretch next() {
    for (; start < end && sequence < u32(args.batch); ++sequence) {  // EARLY lengths may shrink between reads.
      const Count keys = read_length<EARLY>(args, sequence), count = units(keys), first_unit = start;
      const bool whole = count <= 1 + SHORT;
      const u32 first_team = (first_unit + (whole ? count / 2 : MARGIN)) / size;
      const u32 last_team = whole ? first_team : (first_unit + count - 1 - MARGIN) / size;
      start += count;
      if (team < first_team || team > last_team) continue;
      const Count oldest = oldest_key(args, keys), cut = oldest + (team * size - first_unit - 1) * KEYS;
      const Count first_key = team == first_team ? oldest : cut, end_key = team == last_team ? keys : cut + size * KEYS;
      return {sequence++, team - first_team, last_team - first_team + 1, keys, first_key, end_key};
    }
    return {};
  }

 private:
  static constexpr u32 MARGIN = 3;
  static_assert(2 * MARGIN <= 1 + SHORT);

  __device__ void find_on_line() {
    Count mine = units_of_lane(), total = mine;
#pragma unroll 8
    for (u32 each = 32 + lane(); each < u32(args.batch); each += 32) total += units(read_length<EARLY>(args, each));
    total = sum_of_warp(total);
    size = ceil_div<u64>(total * args.share_numerator, args.share_denominator);
    const Count begin = team * size;
    if (begin >= total) return;
    end = smaller(begin + size, total);

    for (Count sum; start + (sum = sum_of_warp(mine)) <= begin; mine = units_of_lane()) {
      start += sum;
      sequence += 32;
    }
    const bool passed = start + running_sum(mine) <= begin;
    start += sum_of_warp(passed ? mine : 0);
    sequence += __popc(__ballot_sync(WHOLE_WARP, passed));
  }

  __device__ Count units(Count length) const { return 1 + count_chunks(args, length); }
  __device__ Count units_of_lane() const {
    return sequence + lane() < u32(args.batch) ? units(read_length<EARLY>(args, sequence + lane())) : 0;
  }

  const Arguments& args;
  u32 team, sequence = 0;
  Count size, end = 0;  // Of the share, in units.
  Count start = 0;      // The sequence's first unit.
};

// Dealing the work out evenly, whatever the lengths, with no help from the host.
//
// The sequences lie end to end on a line: one unit for starting each, then one for each chunk of KEYS keys in reach.
// Every team takes an equal share of the line, and works out its own from the lengths.
//
//   sequences  | 0 . . . . . . . . . . . . | 1 . | 2 . . . | 3 | 4 . . . . |
//   teams      |     0     |     1     |     2     |     3     |     4     |
//
// Merging costs about as much as a round of a crew's chunks. So a short sequence goes whole to the team that holds its
// middle, and a long one is not cut near its ends.
#pragma once
#include "attention/arguments.cuh"

// What a team does of one sequence: the part numbered `part` of `parts`.
struct Stretch {
  u32 sequence, part, parts;
  Count length, first_key, end_key;
};

// EARLY is for use before `wait_for_previous_kernel`: see `read_index`.
template <bool EARLY> class Share {
 public:
  __device__ Share(const Arguments& args, u32 team) : args(args), team(team) {
    Count mine = units_of_lane(), total = mine;
#pragma unroll 8
    for (u32 each = 32 + lane(); each < u32(args.batch); each += 32) total += units(length(each));
    total = sum_of_warp(total);
    size = ceil_div<u64>(total * args.share_numerator, args.share_denominator);
    const Count begin = team * size;
    if (begin >= total) return;
    end = smaller(begin + size, total);

    for (Count sum; start + (sum = sum_of_warp(mine)) <= begin; mine = units_of_lane()) {
      start += sum;
      sequence += 32;
    }
    if (!ONE_SEQUENCE) {
      const bool passed = start + running_sum(mine) <= begin;
      start += sum_of_warp(passed ? mine : 0);
      sequence += __popc(__ballot_sync(WHOLE_WARP, passed));
    }
  }

  // One of no parts once the share is done.
  __device__ Stretch next() {
    for (; start < end && sequence < u32(args.batch); ++sequence) {  // EARLY lengths may shrink between reads.
      const Count keys = length(sequence), count = units(keys), first_unit = start;
      const bool whole = count <= WHOLE;
      const u32 first_team = (first_unit + (whole ? count / 2 : MARGIN)) / size;
      const u32 last_team = whole ? first_team : (first_unit + count - 1 - MARGIN) / size;
      start += count;
      if (team < first_team || team > last_team) continue;
      const Count oldest = keys - in_reach(keys), cut = oldest + (team * size - first_unit - 1) * KEYS;
      const Count first_key = team == first_team ? oldest : cut, end_key = team == last_team ? keys : cut + size * KEYS;
      return {sequence++, team - first_team, last_team - first_team + 1, keys, first_key, end_key};
    }
    return {};
  }

 private:
  static constexpr u32 MARGIN = 3, WHOLE = larger<u32>(2 * MARGIN, 2 * CREW + 1);

  __device__ Count length(u32 index) const {
    return smaller<i64>(larger<Length>(read_index<EARLY>(args.lengths.at(index)), 0), args.capacity);
  }

  __device__ Count in_reach(Count length) const { return smaller<Count>(length, args.reach); }
  __device__ Count units(Count length) const { return 1 + ceil_div<Count>(in_reach(length), KEYS); }
  __device__ Count units_of_lane() const {
    return sequence + lane() < u32(args.batch) ? units(length(sequence + lane())) : 0;
  }

  // Of this lane's value and all lower lanes'.
  __device__ static Count running_sum(Count value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const Count below = __shfl_up_sync(WHOLE_WARP, value, distance);
      value += lane() >= distance ? below : 0;
    }
    return value;
  }

  const Arguments& args;
  u32 team, sequence = 0;
  Count size, end = 0;  // Of the share, in units.
  Count start = 0;      // The sequence's first unit.
};

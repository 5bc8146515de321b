// Stream-K scheduling, which balances the work whatever the sequences' lengths, with no help from the host.
//
// The sequences lie end to end in one iteration space: one unit for starting each, and then one for each KV tile of
// KEYS visible keys. Every worker takes an equal range of that space, and computes its own range from the lengths.
//
//   sequences  | 0 . . . . . . . . . . . . | 1 . | 2 . . . | 3 | 4 . . . . |
//   workers    |     0     |     1     |     2     |     3     |     4     |
//
// A short sequence goes whole to the worker that holds its middle, and a long one is not split near its ends.
#pragma once
#include "attention/per_sequence_splits.cuh"

template <bool SPECULATIVE> class StreamKScheduler {
 public:
  __device__ StreamKScheduler(const Arguments& args, u32 worker) : args(args), worker(worker) {}

  __device__ KvSplit first() {
    if (KvSplit only = {}; FEW_SEQUENCES && find_only_split<SPECULATIVE>(args, worker, only)) return only;
    find_range();
    return next();
  }

  __device__ KvSplit next() {
    // The batch bounds this loop too, as SPECULATIVE lengths may shrink between two reads.
    for (; start < end && sequence < u32(args.batch); ++sequence) {
      const Count keys = load_length<SPECULATIVE>(args, sequence), count = units(keys), first_unit = start;
      const bool whole = count <= 1 + MAX_UNSPLIT_TILES;
      const u32 first_worker = (first_unit + (whole ? count / 2 : MARGIN)) / size;
      const u32 last_worker = whole ? first_worker : (first_unit + count - 1 - MARGIN) / size;
      start += count;
      if (worker < first_worker || worker > last_worker) continue;
      const Count oldest = first_visible_key(args, keys), cut = oldest + (worker * size - first_unit - 1) * KEYS;
      const Count first_key = worker == first_worker ? oldest : cut;
      const Count end_key = worker == last_worker ? keys : cut + size * KEYS;
      return {sequence++, worker - first_worker, last_worker - first_worker + 1, keys, first_key, end_key};
    }
    return {};
  }

 private:
  // No sequence is split within this many units of either end.
  static constexpr u32 MARGIN = 3;
  static_assert(2 * MARGIN <= 1 + MAX_UNSPLIT_TILES);

  // Computes this worker's range, and finds the sequence in which it begins.
  __device__ void find_range() {
    Count lane_units = units_of_lane(), total = lane_units;
#pragma unroll 8
    for (u32 each = 32 + lane_id(); each < u32(args.batch); each += 32)
      total += units(load_length<SPECULATIVE>(args, each));
    total = warp_reduce_sum(total);
    size = ceil_div<u64>(total * args.range_numerator, args.range_denominator);
    const Count begin = worker * size;
    if (begin >= total) return;
    end = minimum(begin + size, total);

    for (Count sum; start + (sum = warp_reduce_sum(lane_units)) <= begin; lane_units = units_of_lane()) {
      start += sum;
      sequence += 32;
    }
    const bool passed = start + warp_inclusive_sum(lane_units) <= begin;
    start += warp_reduce_sum(passed ? lane_units : 0);
    sequence += __popc(__ballot_sync(FULL_MASK, passed));
  }

  __device__ Count units(Count length) const { return 1 + count_kv_tiles(args, length); }
  __device__ Count units_of_lane() const {
    return sequence + lane_id() < u32(args.batch) ? units(load_length<SPECULATIVE>(args, sequence + lane_id())) : 0;
  }

  const Arguments& args;
  u32 worker, sequence = 0;
  Count size, end = 0;  // These give the worker's range, in units.
  Count start = 0;      // This is the first unit of `sequence`.
};

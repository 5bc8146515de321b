// An atomic arrival counter, which finds the last of several splits to finish. Nobody waits on it, and it needs no
// zeroed workspace.
//
// Zeroing the workspace would take a launch, and a counter kept between calls would be shared by CUDA graphs that run
// at once. So a counter in use carries a tag in its upper 56 bits. Whoever finds it untagged initializes it, and the
// last to arrive clears it. The tag is thus never left in memory, where other data has one chance in 2^56 of matching.
#pragma once
#include "attention/arguments.cuh"

class ArrivalCounter {
 public:
  // The constructor starts a load, so call it early. `counter` is null where there is nothing to combine.
  __device__ explicit ArrivalCounter(u64* counter) : counter(counter) {
    if (counter && thread_in_tile() == 0) seen = *static_cast<volatile u64*>(counter);
  }

  // Returns whether this query tile's warps are the last of `arrivals`. The last see what all the others wrote before
  // they arrived. `is_last` lies in shared memory, and broadcasts the answer to the tile's warps.
  __device__ bool arrive(u32 arrivals, bool& is_last) const {
    if (thread_in_tile() == 0 && seen >> 8 != TAG >> 8) atomicCAS(counter, seen, TAG);
    sync_tile_warps();
    if (thread_in_tile() == 0) {
      is_last = atomic_increment_acq_rel(counter) == TAG + arrivals - 1;
      if (is_last) *counter = 0;
    }
    sync_tile_warps();
    return is_last;
  }

 private:
  static constexpr u64 TAG = 0xffb3d1a67f95c200;  // Each half is a float32 NaN that no arithmetic produces.
  u64* counter;
  u64 seen = 0;
};

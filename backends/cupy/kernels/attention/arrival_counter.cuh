// Finding the last of several crews to arrive, with no waiting, and with a counter that nobody has cleared.
//
// Clearing scratch would take a launch, and a counter kept between calls would be shared by graphs that run at once.
// So a counter in use carries a mark in its upper 56 bits. Whoever finds it unmarked starts it, and the last to arrive
// wipes it: the mark is never left in memory, where other data has one chance in 2^56 of looking like it.
#pragma once
#include "attention/arguments.cuh"

class Meeting {
 public:
  // Starts a read, so come early. The counter is null for a crew that meets nobody.
  __device__ explicit Meeting(u64* counter) : counter(counter) {
    if (counter && thread_in_crew() == 0) seen = *static_cast<volatile u64*>(counter);
  }

  // The last crew sees what every crew wrote before it arrived. `verdict` is in the crew's shared memory.
  __device__ bool arrive_last(u32 crews, bool& verdict) const {
    if (thread_in_crew() == 0 && seen >> 8 != MARK >> 8) atomicCAS(counter, seen, MARK);
    sync_crew();
    if (thread_in_crew() == 0) {
      verdict = count_in_order(counter) == MARK + crews - 1;
      if (verdict) *counter = 0;
    }
    sync_crew();
    return verdict;
  }

 private:
  static constexpr u64 MARK = 0xffb3d1a67f95c200;  // Each half is a float32 NaN that no arithmetic makes.
  u64* counter;
  u64 seen = 0;
};

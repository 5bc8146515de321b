// A ring of slots in shared memory that some warps fill and others drain.
//
// Either all the blocks of a cluster are SHARERS, which fill each other's rings, or each has its ring to itself.
#pragma once
#include "ptx/mbarrier.cuh"

template <int SLOTS> struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  // Each warp keeps its own place.
  struct Turn {
    u32 slot = 0, lap = 0;

    __device__ void advance() {
      if (++slot == SLOTS) slot = 0, lap ^= 1;
    }
  };

  // By one warp, before `share_barriers`. Where lanes fill the slots, every lane that drains them arrives: racecheck
  // does not see that one lane may speak for its warp.
  __device__ void expect(u32 fillers, u32 drainers) {
    static_assert(SLOTS <= 32);
    if (lane() < SLOTS) full[lane()].expect(fillers), empty[lane()].expect(drainers);
  }

  __device__ void wait_until_full(Turn turn) const { full[turn.slot].wait(turn.lap); }
  __device__ void wait_until_empty(Turn turn) const { empty[turn.slot].wait(turn.lap ^ 1); }

  // By a whole warp, which arrives once in each sharer.
  __device__ void release(Turn turn) {
    if (lane() >= SHARERS) return;
    if constexpr (SHARERS == 1)
      empty[turn.slot].arrive();
    else
      empty[turn.slot].arrive_in(lane());
  }

  // A block must not end while another may still arrive at its barriers, so its filler stays until they all have.
  __device__ void outlast_sharers(Turn turn) const {
    for (int i = 0; SHARERS > 1 && i < SLOTS; ++i, turn.advance()) wait_until_empty(turn);
  }
};

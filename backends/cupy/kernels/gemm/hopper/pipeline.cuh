// A producer-consumer pipeline: a circular buffer of stages in shared memory, each with a full and an empty mbarrier.
//
// MULTICAST blocks fill each other's stages by TMA multicast. That is either all the blocks of the cluster, or 1.
#pragma once
#include "ptx/mbarrier.cuh"

template <int NUM_STAGES> struct Pipeline {
  Mbarrier full[NUM_STAGES], empty[NUM_STAGES];

  // Each warp keeps its own state: the index of a stage, and the phase of its barriers.
  struct State {
    u32 index = 0, phase = 0;

    __device__ void advance() {
      if (++index == NUM_STAGES) index = 0, phase ^= 1;
    }
  };

  // One warp calls this, before `fence_barrier_init_and_sync`. Where lanes rather than TMA fill the stages, every
  // consumer lane must arrive, as racecheck does not see that one lane may arrive for its warp.
  __device__ void init(u32 producer_arrivals, u32 consumer_arrivals) {
    static_assert(NUM_STAGES <= 32);
    if (lane_id() < NUM_STAGES) full[lane_id()].init(producer_arrivals), empty[lane_id()].init(consumer_arrivals);
  }

  __device__ void consumer_wait(State state) const { full[state.index].wait(state.phase); }
  __device__ void producer_acquire(State state) const { empty[state.index].wait(state.phase ^ 1); }

  // A whole warp calls this, and arrives once in each multicast block.
  __device__ void consumer_release(State state) {
    if (lane_id() >= MULTICAST) return;
    if constexpr (MULTICAST == 1)
      empty[state.index].arrive();
    else
      empty[state.index].arrive_remote(lane_id());
  }

  // A block must not exit while another may still arrive at its barriers, so its producer waits until they all have.
  __device__ void producer_tail(State state) const {
    for (int i = 0; MULTICAST > 1 && i < NUM_STAGES; ++i, state.advance()) producer_acquire(state);
  }
};

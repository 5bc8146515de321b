// A ring of slots in shared memory that some warps fill and others drain, and clusters of blocks.
#pragma once
#include "memory.cuh"

// The CLUSTER blocks of a cluster run at the same time, and reach each other's shared memory.
__device__ inline u32 place_in_cluster() { return blockIdx.x % CLUSTER; }

// Where a place in this block's shared memory lies in another block of the cluster.
__device__ inline u32 address_in(u32 block, const void* place) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(block));
  return address;
}

// True in one lane of the warp, always the same.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A round ends when all of its arrivals, and all of the bytes that they announced, have come.
struct Barrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void expect(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive_announcing(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's `copy_async`s have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // A warp arrives once at this barrier in every block of the cluster.
  __device__ void arrive_across_cluster() {
    if (lane() >= CLUSTER) return;
    if constexpr (CLUSTER == 1)
      arrive();
    else
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(lane(), this)) : "memory");
  }

  // Until the latest round of this parity has ended. On a new barrier, parity 1 passes at once.
  __device__ void wait(u32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(address()), "r"(parity) : "memory");
  }
};

template <int SLOTS> struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  // Each warp keeps its own place.
  struct Turn {
    u32 slot = 0, lap = 0;

    __device__ void advance() {
      if (++slot == SLOTS) slot = 0, lap ^= 1;
    }
  };

  // By one warp, before `share_barriers`.
  __device__ void expect(u32 fillers, u32 drainers) {
    static_assert(SLOTS <= 32);
    if (lane() < SLOTS) full[lane()].expect(fillers), empty[lane()].expect(drainers);
  }

  __device__ void wait_until_full(Turn turn) const { full[turn.slot].wait(turn.lap); }
  __device__ void wait_until_empty(Turn turn) const { empty[turn.slot].wait(turn.lap ^ 1); }

  // A block must not end while another may still arrive at its barriers, so its filler stays until they all have.
  __device__ void outlast_cluster(Turn turn) const {
    for (int i = 0; CLUSTER > 1 && i < SLOTS; ++i, turn.advance()) wait_until_empty(turn);
  }
};

// Makes new barriers visible to the copy engine and to every thread of the cluster.
__device__ inline void share_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (CLUSTER > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  __syncthreads();
}

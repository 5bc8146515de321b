// A receive buffer in distributed shared memory (DSMEM). Each of SENDERS blocks of the cluster writes one Message into
// it with st.async, and an mbarrier counts the bytes.
//
// This needs no fence, which would also wait for the copies in flight. A block must call `wait` before it exits, as
// other blocks may still be writing to its shared memory.
#pragma once
#include "ptx/mbarrier.cuh"

template <class Message, int SENDERS = CLUSTER> struct alignas(16) DsmemBuffer {
  Message from[SENDERS];
  Mbarrier full;

  // One thread calls this, before `fence_barrier_init_and_sync`.
  __device__ void init() { full.init(1); }

  // Returns the slot that this block's message has in every block's buffer.
  __device__ Message& own_slot() { return from[block_rank_in_cluster() % SENDERS]; }

  // Writes a part of `own_slot()`, of 4 or 16 bytes, in the buffer of block `rank`. Every part must be sent once.
  template <class Part> __device__ void send(u32 rank, const Part& part, Part value) {
    st_async(rank, part, value, full);
  }

  // `is_leader` must be true in exactly one of the waiting threads. That one tells the barrier how many bytes to
  // expect, which may have arrived already.
  __device__ void wait(bool is_leader) {
    if (is_leader) full.arrive_expect_tx(sizeof(from));
    full.wait_acquire_cluster();
  }
};

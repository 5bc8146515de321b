// One Letter from each of SENDERS blocks of the cluster, written straight into the receiver's shared memory.
//
// It needs no fence, which would wait for the copies in flight. A block must `wait` before it ends.
#pragma once
#include "ptx/mbarrier.cuh"

template <class Letter, int SENDERS = CLUSTER> struct alignas(16) Mailbox {
  Letter from[SENDERS];
  Barrier landed;

  // By one thread, before `share_barriers`.
  __device__ void open() { landed.expect(1); }

  __device__ Letter& mine() { return from[place_in_cluster() % SENDERS]; }

  // Sets a part of `mine()`, of 4 or 16 bytes, in one block's mailbox. Every part must be sent once.
  template <class Part> __device__ void send(u32 block, const Part& part, Part value) {
    const u32* words = reinterpret_cast<const u32*>(&value);
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
    if constexpr (sizeof(Part) == 4)
      asm volatile(SEND ".b32 [%0], %2, [%1];" ::"r"(address_in(block, &part)), "r"(address_in(block, &landed)),
                   "r"(words[0]) : "memory");
    else
      asm volatile(SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(address_in(block, &part)),
                   "r"(address_in(block, &landed)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
#undef SEND
  }

  // Exactly one of the threads that wait `announces` the letters' bytes, which may have landed already.
  __device__ void wait(bool announces) {
    if (announces) landed.arrive_announcing(sizeof(from));
    landed.wait_for_cluster();
  }
};

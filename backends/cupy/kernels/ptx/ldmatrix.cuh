// ldmatrix and stmatrix: moves between shared memory and mma fragments.
//
// Each moves four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 each point at one row of matrix i.
#pragma once
#include "common/shared_memory.cuh"

template <bool TRANSPOSE> __device__ void ldmatrix_x4(u32& m0, u32& m1, u32& m2, u32& m3, const void* row) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3) : "r"(shared_address(row)) : "memory");
}

// This one needs sm_90.
template <bool TRANSPOSE> __device__ void stmatrix_x4(void* row, u32 m0, u32 m1, u32 m2, u32 m3) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

// The two halves of `pdl_wait` (pdl.cuh), for a kernel that lets the next one launch earlier or later than it waits.
#pragma once

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// One thread calls this for its block. The next kernel's own wait still lasts until this one has finished.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

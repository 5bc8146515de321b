# The weight-only 8-bit and FP4 formats, with the 4-bit GEMM to compare them with, on Llama-3-8B's weights.
- workloads: [w4, w8a16, fp8a16, mxfp4, nvfp4]
  m: [1, 16, 64, 256, 4096]
  shapes:
    - {n: 6144, k: 4096} # query, key and value
    - {n: 4096, k: 4096} # output
    - {n: 28672, k: 4096} # gate and up
    - {n: 4096, k: 14336} # down

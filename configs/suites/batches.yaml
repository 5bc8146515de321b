# The 4-bit GEMM on Llama-3-8B's weights. Sizes just past a power of two are where a performance cliff would show.
- workloads: w4
  m: [1, 2, 3, 5, 8, 9, 16, 17, 32, 33, 48, 64, 65, 100, 128, 129, 257, 400, 513, 1025, 2500, 4096]
  shapes:
    - {n: 6144, k: 4096} # query, key and value
    - {n: 4096, k: 4096} # output
    - {n: 28672, k: 4096} # gate and up
    - {n: 4096, k: 14336} # down

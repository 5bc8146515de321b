# The other forms of the 4-bit GEMM, with the usual one to compare them with, on Llama-3-8B's weights.
- workloads: [w4, w4_fp16, w4_bf16_scales, w4_act_order, w4a8]
  m: [1, 16, 64, 256, 1024, 4096]
  shapes:
    - {n: 6144, k: 4096} # query, key and value
    - {n: 4096, k: 4096} # output
    - {n: 28672, k: 4096} # gate and up
    - {n: 4096, k: 14336} # down

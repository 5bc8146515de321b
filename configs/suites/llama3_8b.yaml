# The main results: Llama-3-8B's weights and attention, and two mixtures of experts.
- workloads: [w4, int8, fp8]
  m: [1, 16, 64, 256, 4096]
  shapes:
    - {n: 6144, k: 4096} # query, key and value
    - {n: 4096, k: 4096} # output
    - {n: 28672, k: 4096} # gate and up
    - {n: 4096, k: 14336} # down

- workloads: grouped_fp8
  m: [128, 8192]
  shapes:
    - {groups: 8, n: 14336, k: 4096} # Mixtral-8x7B
    - {groups: 128, n: 1536, k: 2048} # Qwen3-30B-A3B

- workloads: [decode_bf16, decode_fp8]
  shapes:
    - {m: 1, context: [1024, 32768], head_dim: 128}
    - {m: [16, 64], context: 4096, head_dim: 128}
    - {m: 256, context: 1024, head_dim: 128}
    - {m: 64, context: 4096, head_dim: 64}

# Every operator, at sizes that suit a CPU.
- workloads: [w4, int8, fp8, linear_int8, linear_fp8, quantize_int8, quantize_fp8, add_rms_norm, silu_mul]
  m: [1, 16]
  n: 2048
  k: 1024

- workloads: [w8a16, fp8a16, mxfp4, nvfp4]
  m: 16
  n: 2048
  k: 1024

# With no `scheme`, this runs every one.
- workloads: linear
  m: 1
  n: 2048
  k: 1024

- workloads: add_rms_norm_linear
  scheme: w4a16
  m: 1
  n: 2048
  k: 1024

- workloads: grouped_fp8
  groups: 4
  m: [4, 32]
  n: 512
  k: 1024

- workloads: [decode_bf16, decode_fp8, write_kv_cache, rotate_and_cache, rotate_and_attend]
  m: [1, 4]
  context: 256
  head_dim: 64

- workloads: [prefill_bf16, mla_bf16]
  m: 1
  tokens: 64
  context: 256
  head_dim: 64
  heads: 16

- workloads: [route, linear_route, moe_w4a16, moe_mxfp4, moe_fp8_block]
  m: 4
  experts: 8
  top_k: 2
  hidden: 512
  intermediate: 256

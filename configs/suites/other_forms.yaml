# The workloads that the other suites leave out, with the plain int8 and fp8 GEMMs to compare them with.
- workloads: [int8, linear_int8, int8_zero_point, fp8, linear_fp8, fp8_exact, fp8_block, linear_fp8_block]
  m: [1, 16, 64, 256, 4096]
  n: 4096
  k: 4096

# With no `scheme`, this runs every one.
- workloads: linear
  m: [1, 16, 256, 4096]
  n: 4096
  k: 4096

- workloads: [grouped_int8, grouped_fp8_block]
  m: [128, 8192]
  shapes:
    - {groups: 8, n: 14336, k: 4096}
    - {groups: 128, n: 1536, k: 2048}

- workloads: [quantize_int8, quantize_fp8, write_kv_cache, add_rms_norm, silu_mul, rotate_and_cache]
  m: [1, 16, 256, 4096]
  k: 4096
  head_dim: 128

# The GEMMs of a decoding step that fuse their norm and gate, on Llama-3-8B's gate and up projection.
- workloads: add_rms_norm_linear
  scheme: [w4a16, w8a8, fp8]
  m: [1, 2, 4, 16]
  n: 28672
  k: 4096

# Attention with the rotary embedding and the cache write inside it, and without them.
- workloads: [rotate_and_attend, decode_bf16]
  m: [1, 16, 32]
  context: [256, 4096]
  head_dim: 128

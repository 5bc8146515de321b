# Prompts, a chunk over a longer context, and an engine's mixed step, with Llama-3-8B's heads.
- workloads: prefill_bf16
  shapes:
    - {m: 1, tokens: 4096, context: 4096, head_dim: [128, 64]}
    - {m: 1, tokens: 16384, context: 16384, head_dim: 128}
    - {m: 16, tokens: 512, context: 512, head_dim: 128}
    - {m: 1, tokens: 512, context: 8192, head_dim: 128}

# One prompt of 1024 tokens, and 63 sequences of 2048 keys that decode.
- workloads: prefill_bf16_mixed
  m: 64
  tokens: 1024
  context: 2048
  head_dim: 128

# DeepSeek-V3 has 128 heads, or 16 on each of 8 GPUs.
- workloads: mla_bf16
  shapes:
    - {m: 1, context: 32768, heads: 16}
    - {m: 64, context: 4096, heads: [16, 128]}
    - {m: 16, context: 4096, heads: 128}

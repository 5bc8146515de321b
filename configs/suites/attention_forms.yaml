# The other forms of attention, with the usual two decodes to compare them with.
- workloads:
    - decode_bf16
    - decode_bf16_4_tokens
    - decode_fp8
    - decode_fp8_4_tokens
    - decode_fp8_dynamic
    - decode_int8
    - decode_int8_dynamic
  m: 64
  context: 4096
  head_dim: 128

# The skewed batch has one sequence of 32768 keys and 63 of 512. The window is 4096 keys.
- workloads: [decode_bf16_skewed, decode_fp8_skewed, decode_bf16_window, decode_fp8_window]
  m: 64
  context: 32768
  head_dim: 128

# Each has 250 MB of cache or more at 8 bits.
- workloads: [decode_bf16_shaped, decode_fp8_shaped]
  shapes:
    - {m: 64, context: 4096, head_dim: 128, heads: 28, kv_heads: 4, page_size: 16} # Qwen2.5-7B
    - {m: 32, context: 4096, head_dim: 128, heads: 64, kv_heads: 8, page_size: 16} # Llama-3-70B
    - {m: 16, context: 2048, head_dim: 128, heads: 32, kv_heads: 32, page_size: 16} # Llama-2-7B
    - {m: 128, context: 8192, head_dim: 128, heads: 16, kv_heads: 1, page_size: 16} # one KV head
    - {m: 64, context: 4096, head_dim: 64, heads: 64, kv_heads: 8, page_size: 16} # gpt-oss
    - {m: 24, context: 2048, head_dim: 96, heads: 32, kv_heads: 32, page_size: 16} # Phi-3-mini
    - {m: 16, context: 4096, head_dim: 256, heads: 16, kv_heads: 8, page_size: 16} # Gemma-2-9B
    - {m: 1024, context: 128, head_dim: 128, heads: 32, kv_heads: 8, page_size: 16}
    - {m: 1, context: 131072, head_dim: 128, heads: 32, kv_heads: 8, page_size: 16}
    - {m: 17, context: 7777, head_dim: 128, heads: 32, kv_heads: 8, page_size: 16} # 136 heads, just past 132 SMs
    - {m: 32, context: 4096, head_dim: 128, heads: 32, kv_heads: 8, page_size: [1, 64]}

- workloads: mla_fp8
  m: 64
  context: 4096
  heads: [16, 128]

- workloads: prefill_fp8
  m: 1
  tokens: 4096
  context: 4096
  head_dim: 128

- workloads: prefill_fp8_mixed
  m: 64
  tokens: 1024
  context: 2048
  head_dim: 128

# Beside a prompt of 1024 tokens, one sequence of 32768 keys and 62 of 512 decode.
- workloads: prefill_bf16_skewed
  m: 64
  tokens: 1024
  context: 32768
  head_dim: 128

- workloads: prefill_bf16_shaped
  m: 1
  tokens: 4096
  context: 4096
  page_size: 16
  shapes:
    - {head_dim: 128, heads: 28, kv_heads: 4} # Qwen2.5-7B
    - {head_dim: 128, heads: 32, kv_heads: 32} # Llama-2-7B
    - {head_dim: 256, heads: 16, kv_heads: 8} # Gemma-2-9B
    - {head_dim: 512, heads: 32, kv_heads: 4}

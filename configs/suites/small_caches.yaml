# Decode attention for a few users, where memory latency and the split-KV merge cost more than bandwidth does.
- workloads: [decode_bf16_shaped, decode_fp8_shaped]
  shapes:
    - {m: 8, context: 512, head_dim: 64, heads: 9, kv_heads: 3, page_size: 16} # SmolLM2-135M
    - {m: 3, context: 700, head_dim: 128, heads: 28, kv_heads: 4, page_size: 16} # Qwen2.5-7B
    - {m: [2, 3, 8], context: 2048, head_dim: 128, heads: 32, kv_heads: 8, page_size: 16} # Llama-3-8B
    - {m: 1, context: 4096, head_dim: 128, heads: 8, kv_heads: 1, page_size: 16} # an eighth of Llama-3-70B
    - {m: 4, context: 8192, head_dim: 128, heads: 64, kv_heads: 4, page_size: 16} # Qwen3-235B
    - {m: 4, context: 8192, head_dim: 128, heads: 128, kv_heads: 1, page_size: 16}

# Decoding with other models' weights, each of 8 MB or more at 4 bits.
- workloads: [w4, int8, fp8]
  m: [1, 16]
  shapes:
    # Qwen2.5-7B
    - {n: 4608, k: 3584}
    - {n: 37888, k: 3584}
    - {n: 3584, k: 18944}
    # Llama-3-70B
    - {n: 10240, k: 8192}
    - {n: 8192, k: 8192}
    - {n: 57344, k: 8192}
    - {n: 8192, k: 28672}
    # Gemma-2-9B
    - {n: 8192, k: 3584}
    - {n: 28672, k: 3584}
    - {n: 3584, k: 14336}
    # Phi-3-mini
    - {n: 9216, k: 3072}
    - {n: 16384, k: 3072}
    - {n: 3072, k: 8192}
    # DeepSeek-V3
    - {n: 24576, k: 1536}
    - {n: 32768, k: 512}
    - {n: 7168, k: 16384}
    - {n: 4096, k: 7168}

"""The `model_type`s that our loop serves. A test compares each one's logits with those of `model.generate`.

A model whose only memory of earlier tokens is attention may join them. Any other would give wrong text with no error,
and nothing in `transformers` tells the two kinds apart.
"""

_NAMES = """
    afmoe apertus arcee beam bitnet cohere cohere2 cohere2_moe ctrl cwm diffllama dots1 ergo ernie4_5 ernie4_5_moe
    exaone exaone4 exaone_moe flex_olmo flint gemma gemma2 gemma3 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode
    gpt_neox gpt_oss granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama llava mellum
    minicpm5_moe minimax_m2 ministral ministral3 mistral mistral3 mixtral nanochat olmo olmo2 olmo3 olmoe opt
    param2moe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_moe seed_oss smollm3 solar_open
    starcoder2 vaultgemma
"""
MODEL_TYPES = frozenset(_NAMES.split())

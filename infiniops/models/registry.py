"""The table of model families. A model that is not in it generates through `model.generate`, and cannot be sharded."""

from typing import Any

from .families import gpt_oss, llama, mistral, mixtral, mixture, qwen2, qwen2_moe, qwen3, qwen3_moe
from .family import Family
from .forward.fused_pass import FusedPass

# Our token loop serves these families through their own forward pass, and they cannot be sharded.
_TOKEN_LOOP_ONLY = """
    afmoe apertus arcee axk1 beam bitnet cohere cohere2 cohere2_moe ctrl cwm deepseek_v2 deepseek_v3 diffllama dots1
    ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo flint gemma3 gemma4 gemma4_text gemma4_unified
    gemma4_unified_text glm glm4 glm4_moe_lite gpt2 gpt_bigcode gpt_neox granite_swa granitemoe granitemoe_swa
    granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe
    kimi_k25 kolibri1 laguna llava mellum minicpm3 minicpm5_moe minimax_m2 ministral ministral3 mistral3 mistral4
    nanochat olmo2 olmo3 olmoe opt param2moe persimmon phi phi3 phimoe sarvam_moe seed_oss solar_open starcoder2
    vaultgemma youtu
"""

FAMILIES = {
    family.model_type: family
    for family in (
        llama.FAMILY,
        mistral.FAMILY,
        qwen2.FAMILY,
        qwen3.FAMILY,
        mixtral.FAMILY,
        qwen2_moe.FAMILY,
        qwen3_moe.FAMILY,
        gpt_oss.FAMILY,
        Family("gemma", sharding=llama.SHARDING),
        Family("gemma2", sharding=llama.SHARDING),
        Family("gemma3_text", sharding=llama.SHARDING),
        Family("glm4_moe", sharding=mixture.SHARDING),
        Family("granite", sharding=llama.SHARDING),
        Family("olmo", sharding=llama.SHARDING),
        Family("smollm3", sharding=llama.SHARDING),
        *map(Family, _TOKEN_LOOP_ONLY.split()),
    )
}
TOKEN_LOOP_TYPES = frozenset(name for name, family in FAMILIES.items() if family.in_token_loop)
SHARDING_PLANS = {name: family.sharding for name, family in FAMILIES.items() if family.sharding}


def fused_pass_for(model: Any) -> type[FusedPass] | None:
    """The fused pass that computes what the model's own forward pass does, if there is one.

    The model's classes decide rather than its `model_type`, because one family's classes can load another's config.
    """
    passes = (family.fused_pass for family in FAMILIES.values() if family.fused_pass)
    return next((each for each in passes if each.accepts(model)), None)

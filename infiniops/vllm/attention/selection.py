"""Deciding whether an attention layer runs on our backend or stays on vLLM's."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from ...backend import Attention
from .. import record
from ..eligibility import backends_decline, current_device, model_with_own_kernels
from ..interfaces import (
    CUSTOM_ATTENTION,
    AttentionLayer,
    MLAAttention,
    choose_attention_backend,
    current_config,
    current_platform,
    has_ragged_graphs,
    register_attention_backend,
    replace_function,
)
from .capabilities import FP8_CACHES
from .latent import InfiniOpsMLABackend
from .paged import InfiniOpsAttentionBackend

_PATH = f"{InfiniOpsAttentionBackend.__module__}.{InfiniOpsAttentionBackend.__name__}"
_layer_is_usual = ContextVar("layer_is_usual", default=False)
"""It is set while a layer is constructed. The subclasses that change the mask ask for a backend before that."""


def default_declines(settings: Any) -> str | None:
    """Say why vLLM keeps a layer that we could serve, if the user chose no backend. This follows measurements."""
    config = current_config()
    if config.attention_config.flash_attn_version is not None:
        return "a version of FlashAttention is set"
    if not current_device().has_wgmma:
        return "our attention is the default only on Hopper"
    if settings.use_mla:
        return "our attention is not the default for MLA"
    if settings.kv_cache_dtype in FP8_CACHES:
        return "our attention is not the default for an fp8 cache"
    if has_ragged_graphs(config):
        return "our attention is not the default with CUDA graphs of mixed batches"
    if settings.head_size not in (64, 128):
        return "our attention is the default only for heads of 64 or 128"
    return backends_decline("attention_prefill", settings.dtype, Attention(1, 1, settings.head_size))


def offer_attention() -> None:
    """Take the name that vLLM keeps for a plug-in's backend, unless another has, and join in each layer's choice."""
    if not CUSTOM_ATTENTION.is_overridden():
        register_attention_backend(CUSTOM_ATTENTION, _PATH)
    replace_function(choose_attention_backend, _choose)
    for kind in (AttentionLayer, MLAAttention):
        kind.__init__ = _judging_the_layer(kind)


def _choose(backend: Any, attn_selector_config: Any, **others: Any) -> Any:
    """`backend` is the user's choice, if any. vLLM caches its own choice by the settings, which do not decide ours."""
    settings = attn_selector_config
    asked = backend is CUSTOM_ATTENTION and backend.get_path() == _PATH
    if backend is None or asked:
        ours = InfiniOpsMLABackend if settings.use_mla else InfiniOpsAttentionBackend
        if (reason := _declines(ours, settings, asked)) is None:
            record.decided(ours.__name__)
            return ours
        record.declined(reason)
        backend = None
    return choose_attention_backend(backend=backend, attn_selector_config=settings, **others)


def _declines(ours: Any, settings: Any, asked: bool) -> str | None:
    if not _layer_is_usual.get():
        return "an attention layer is of a kind that only vLLM's backends serve"
    if model := model_with_own_kernels():
        return f"{model} has attention kernels of its own"
    capability = current_platform.get_device_capability()
    if unsupported := ", ".join(ours.validate_configuration(device_capability=capability, **settings._asdict())):
        if asked:  # As vLLM does for its own backends.
            raise ValueError(f"InfiniOps cannot serve --attention-backend CUSTOM here: {unsupported}.")
        return f"for our attention, {unsupported}"
    return None if asked else default_declines(settings)


def _judging_the_layer(kind: Any) -> Callable[..., None]:
    """vLLM tells a backend only some of a layer's arguments before it chooses one."""
    construct = kind.__init__
    parameters = inspect.signature(construct).parameters

    @wraps(construct)
    def judge_and_construct(layer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(list(parameters)[1:], args, strict=False)) | kwargs
        token = _layer_is_usual.set(
            type(layer) is kind
            and arguments.keys() <= {*parameters, "sinks"}
            and not arguments.get("use_alibi_sqrt")
            and arguments.get("head_size_v") in (None, arguments.get("head_size"))
        )
        try:
            construct(layer, *args, **kwargs)
        finally:
            _layer_is_usual.reset(token)

    return judge_and_construct

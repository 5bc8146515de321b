"""Applying `model.infiniops_kv_cache` to `transformers`' own cache, so that `model.generate` gets an 8-bit one too."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils as caches

from ..config import QuantizationConfig
from ..ops.quantize import quantize_fp8, quantize_int8

_SCALE_BYTES = 4


def install_kv_cache_hook(model: nn.Module) -> None:
    if _quantize_cache not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_quantize_cache, with_kwargs=True)


def kv_cache_of(model: nn.Module) -> str | None:
    """Look in every submodule, as `quantize_` may have been given only the decoder inside the model."""
    return next(filter(None, (vars(each).get("infiniops_kv_cache") for each in model.modules())), None)


def _quantize_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Pickled models refer to this function by name. A static or quantized cache is the caller's choice, and stays."""
    if (kv_cache := getattr(model, "infiniops_kv_cache", None)) is None:
        return
    for given in kwargs.values():
        past = given.self_attention_cache if isinstance(given, caches.EncoderDecoderCache) else given
        if isinstance(past, caches.DynamicCache):
            # A model reads the keys of cross-attention straight from the layer.
            config = model.config.get_text_config(decoder=True)
            crossing = getattr(config, "cross_attention_layers", None) or ()
            one_scale = kv_cache == "fp8" and bool(getattr(config, "kv_lora_rank", None))
            for index, layer in enumerate(past.layers):
                if (
                    isinstance(layer, caches.DynamicLayer)
                    and not isinstance(layer, _EightBit)
                    and index not in crossing
                ):
                    past.layers[index] = _converted(layer, kv_cache, one_scale)


def _converted(layer: Any, kv_cache: str, one_scale: bool = False) -> Any:
    """Make the 8-bit form of a cache layer, which keeps its window, its tokens and any recurrent state."""
    if type(layer).update not in (caches.DynamicLayer.update, caches.DynamicSlidingWindowLayer.update):
        raise ValueError(
            f"kv_cache is {kv_cache!r}, but this model's {type(layer).__name__} has no 8-bit form: "
            "leave kv_cache out of the config, or set model.infiniops_kv_cache to None"
        )
    new = _new_layer(type(layer))
    vars(new).update(vars(layer), kv_cache=QuantizationConfig(kv_cache=kv_cache).kv_cache, one_scale=one_scale)
    if layer.is_initialized:
        new.keys, new.values = new.pack(layer.keys, layer.values)
    return new


class _EightBit:
    """Stores [B, heads, T, D + 4]: each token's codes, then the bytes of its float32 scale.

    Whatever the layer does to its tokens (sliding, cropping, reordering beams) then carries the scales along.
    """

    kv_cache: str
    one_scale: bool = False
    """Latent attention stores a latent and a rotary key, which in fp8 share a scale, as they do in our own loop."""

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(*self.pack(key, value), *args, **kwargs)  # type: ignore[misc]
        return _unpack(keys, key.dtype), _unpack(values, value.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """The class is made when first needed, so a pickle names the one that it derives from."""
        return _new_layer, (type(self).__bases__[1],), vars(self)

    def pack(self, key: Tensor, value: Tensor) -> list[Tensor]:
        quantize, packed = quantize_fp8 if self.kv_cache == "fp8" else quantize_int8, []
        for group in [(key, value)] if self.one_scale else [(key,), (value,)]:
            codes, scales = quantize(torch.cat(group, dim=-1))[:2]
            for part in codes.split([each.shape[-1] for each in group], dim=-1):
                packed.append(torch.cat([part, scales.view(part.dtype)], dim=-1) if part.shape[-1] else part)
        return packed


def _unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    if not packed.shape[-1]:  # Latent attention with no rotary part caches values of no width.
        return packed.to(dtype)
    codes, scales = packed[..., :-_SCALE_BYTES], packed[..., -_SCALE_BYTES:]
    return codes.float().mul_(scales.clone(memory_format=torch.contiguous_format).view(torch.float32)).to(dtype)


@cache
def _eight_bit(kind: type) -> type:
    # With a `_layer_type`, `transformers` would register the subclass for every model.
    return type(f"EightBit{kind.__name__}", (_EightBit, kind), {"_layer_type": None})


def _new_layer(kind: type) -> Any:
    return object.__new__(_eight_bit(kind))

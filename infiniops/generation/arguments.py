"""Checking the arguments of `hf.generate`, and translating them into those of `model.generate`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..utils.checks import INDICES, Checks

_DEFAULT_NEW_TOKENS = 64
_MIN_TEMPERATURE = 1e-30
"""A lower temperature acts the same, but would make float32 scores infinite."""
_CUTOFFS = ("top_k", "top_p", "min_p")


def setting(model: Any, settings: Mapping[str, Any], name: str) -> Any:
    """The value that `model.generate` will use: the keyword, or else a generation config's."""
    if name in settings:
        return settings[name]
    given = getattr(settings.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def checked_settings(max_new_tokens: int | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Decide the length and `do_sample`, and convert numbers to Python's own, which `transformers` requires."""
    check, checked, config = Checks("hf.generate"), dict(settings), settings.get("generation_config")
    for name, highest in {"temperature": math.inf, "top_p": 1, "min_p": 1, "repetition_penalty": math.inf}.items():
        if checked.get(name) is not None:
            checked[name] = check.number(name, checked[name])
            if not (0 <= checked[name] <= highest and math.isfinite(checked[name])):
                expected = "from 0 to 1" if highest == 1 else "finite, and 0 or more"
                raise ValueError(check.wrong(name, expected, checked[name]))
    if max_new_tokens is not None:
        checked["max_new_tokens"] = max_new_tokens
    elif not (checked.get("max_length") or (config and (config.max_length or config.max_new_tokens))):
        checked["max_new_tokens"] = _DEFAULT_NEW_TOKENS
    for name in ("max_new_tokens", "top_k"):
        if checked.get(name) is not None:
            checked[name] = check.integer(name, checked[name])
            if checked[name] < 0:
                raise ValueError(check.wrong(name, "an integer from 0 up", checked[name]))

    checked["do_sample"] = _samples(checked)
    if not checked["do_sample"]:
        return {name: value for name, value in checked.items() if name not in ("temperature", *_CUTOFFS)}
    if checked.get("temperature") is not None:
        checked["temperature"] = max(checked["temperature"], _MIN_TEMPERATURE)
    return checked


def _samples(settings: Mapping[str, Any]) -> bool:
    temperature, asked = settings.get("temperature"), settings.get("do_sample")
    if temperature == 0 or asked is not None:
        return bool(asked) and temperature != 0
    implied = temperature is not None or any(settings.get(name) is not None for name in _CUTOFFS)
    return implied or bool(getattr(settings.get("generation_config"), "do_sample", False))


def checked_seed(seed: int | None) -> int | None:
    check = Checks("hf.generate")
    if seed is not None and not -(2**63) <= (seed := check.integer("seed", seed)) < 2**64:
        raise ValueError(check.wrong("seed", "None or an integer of 64 bits", seed))
    return seed


def checked_inputs(model: Any, input_ids: Tensor | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings and the prompts together, with every tensor on the model's device."""
    inputs = dict(settings)
    if input_ids is None:
        input_ids = inputs.pop("inputs", None)
    if model.main_input_name != "input_ids" and isinstance(input_ids, Tensor) and input_ids.is_floating_point():
        inputs[model.main_input_name], input_ids = input_ids, None  # A speech model takes features, for example.
    try:
        stop_ids(model, settings)
    except (TypeError, ValueError):
        name = "eos_token_id" if "eos_token_id" in settings else "generation_config.eos_token_id"
        got = repr(setting(model, settings, "eos_token_id"))
        raise ValueError(Checks("hf.generate").wrong(name, "integers", got)) from None
    # In a call with images or audio, an id outside the vocabulary may be their placeholder.
    media = any(
        isinstance(value, Tensor) and value.is_floating_point()
        for name, value in inputs.items()
        if name != "attention_mask"
    )
    if input_ids is not None:
        inputs["input_ids"] = _checked_prompts(input_ids, None if media else model.get_input_embeddings())
        if inputs.get("attention_mask") is not None and inputs.get("past_key_values", inputs.get("cache")) is None:
            inputs["attention_mask"] = _checked_mask(model, inputs["attention_mask"], inputs["input_ids"])
    return {name: value.to(model.device) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def prompts_and_mask(model: Any, input_ids: Tensor, settings: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return both on the CPU, with a row for each output sequence. A pad id is padding unless it is also an EOS id."""
    prompts, pad_id = input_ids.cpu(), setting(model, settings, "pad_token_id")
    if (mask := settings.get("attention_mask")) is not None:
        valid = mask.cpu() != 0
    elif pad_id is None or int(pad_id) in stop_ids(model, settings):
        valid = torch.ones_like(prompts, dtype=torch.bool)
    else:
        valid = prompts != int(pad_id)
    copies = setting(model, settings, "num_return_sequences") or 1
    return prompts.repeat_interleave(copies, dim=0), valid.repeat_interleave(copies, dim=0)


def new_tokens(model: Any, settings: Mapping[str, Any], prompt: int) -> int:
    """The most tokens that may follow a prompt of this length."""
    count: int = setting(model, settings, "max_new_tokens") or (setting(model, settings, "max_length") or 0) - prompt
    return count


def stop_ids(model: Any, settings: Mapping[str, Any]) -> Tensor:
    ids = setting(model, settings, "eos_token_id")
    return torch.as_tensor([] if ids is None else ids, device="cpu").flatten()


def _checked_prompts(input_ids: Any, embedding: Any) -> Tensor:
    check = Checks("hf.generate")
    check.tensor("input_ids", input_ids, INDICES, ("B", "T"))
    if not input_ids.numel():
        raise ValueError(check.wrong("input_ids", "at least one token", f"the shape {list(input_ids.shape)}"))
    if vocabulary := getattr(embedding, "num_embeddings", None):
        check.within("input_ids", input_ids, vocabulary)
    prompts: Tensor = input_ids.long()
    return prompts


def _checked_mask(model: Any, attention_mask: Any, input_ids: Tensor) -> Tensor:
    check, valid = Checks("hf.generate"), torch.as_tensor(attention_mask) != 0
    if valid.shape != input_ids.shape:
        raise ValueError(check.wrong("attention_mask", f"of shape {list(input_ids.shape)}", list(valid.shape)))
    if not (model.config.is_encoder_decoder or valid[:, -1].all()):
        raise ValueError(check.wrong("attention_mask", "padded on the left", "a prompt that ends in padding"))
    return valid.long()

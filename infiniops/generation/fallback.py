"""Running a call that our token loop does not serve through `model.generate`, with the same seed and errors."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList

from ..models.context_length import check_length, has_learned_positions
from ..models.shallow_copy import private_rotaries, with_submodules
from ..nn.parallel.row_parallel import group_of
from ..quantization.kv_cache import install_kv_cache_hook
from .arguments import new_tokens, prompts_and_mask, stop_ids
from .sampling import nan_logits


def through_transformers(model: Any, inputs: dict[str, Any], generator: torch.Generator | None) -> Any:
    if vars(model).get("infiniops_kv_cache"):  # A user may have set it without the hook.
        install_kv_cache_hook(model)
    model = with_submodules(model, private_rotaries(model))
    guard = _Guard(model, inputs)
    processors = LogitsProcessorList([guard, *(inputs.get("logits_processor") or ())])
    if inputs["do_sample"] and (group := group_of(model)) is not None:  # Every rank must draw the same tokens.
        seed = torch.randint(2**62, (), generator=generator, device=model.device)
        dist.broadcast(seed, group=group, group_src=0)
        generator = torch.Generator(model.device).manual_seed(int(seed))
    with _SamplingGenerator(generator) if generator is not None and inputs["do_sample"] else nullcontext():
        return model.generate(**inputs | {"logits_processor": processors})


class _Guard:
    """A logits processor that changes nothing. It raises where `transformers` would write nonsense or crash."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self._model, self._inputs, self._stop_ids, self._prompt = model, inputs, stop_ids(model, inputs), 0
        self._has_last_position, self._padding = has_learned_positions(model), 0
        if self._has_last_position and "input_ids" in inputs:
            if "position_ids" in inspect.signature(model.forward).parameters:  # Then padding takes no positions.
                self._padding = int((~prompts_and_mask(model, inputs["input_ids"], inputs)[1]).sum(dim=1).min())
            check_length(model, inputs["input_ids"].shape[1] - self._padding)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._prompt, length = self._prompt or input_ids.shape[1], input_ids.shape[1] + 1
        # The last token needs no position, as it is never fed to the model.
        if self._has_last_position and length - self._prompt < new_tokens(self._model, self._inputs, self._prompt):
            check_length(self._model, length - self._padding)
        failed = scores.amax(dim=-1).isnan()
        if failed.any() and not torch.isin(input_ids[failed, self._prompt :].cpu(), self._stop_ids).any(dim=1).all():
            raise nan_logits(self._model.dtype)
        return scores


class _SamplingGenerator(TorchFunctionMode):
    """`model.generate` takes no generator, and seeding the global one would change other threads' draws."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = {"generator": self._generator} if func in (torch.multinomial, torch.rand_like) else {}
        return func(*args, **options | (kwargs or {}))

"""The base of every module that holds codes and scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backend.weight import is_fp8
from ..utils.checks import FP8
from .stored_settings import Settings, store_settings, take_settings


class QuantizedModule(nn.Module):
    """A module whose buffers are codes and scales, which no cast may touch."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(keeping_dtypes(self, fn), recurse)

    def __getstate__(self) -> dict[str, Any]:
        return self._state_with({})

    def _state_with(self, buffers: dict[str, Tensor]) -> dict[str, Any]:
        """The state to pickle, with some buffers replaced. PyTorch cannot unpickle fp8, so that travels as bytes."""
        held = self._buffers | buffers
        fp8 = {name: tensor for name, tensor in held.items() if tensor is not None and is_fp8(tensor)}
        as_bytes = {name: tensor.view(torch.uint8) for name, tensor in fp8.items()}
        dtypes = {name: tensor.dtype for name, tensor in fp8.items()}
        return dict(nn.Module.__getstate__(self)) | {"_buffers": held | as_bytes, "fp8_buffers": dtypes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        dtypes = vars(self).pop("fp8_buffers")
        for name in dtypes:  # Version 0.1.0 pickled a list of the names, as it had one fp8 dtype.
            self.register_buffer(name, self.get_buffer(name).view(FP8 if isinstance(dtypes, list) else dtypes[name]))

    def _settings(self) -> Settings:
        """The settings that its state must record, as they change the results and may show in no tensor's shape."""
        return {}

    def _is_equivalent(self, setting: str, value: float) -> bool:
        """Whether another value of a setting means the same for this module as its own."""
        return False

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        stored = store_settings(self._settings(), next(self.buffers()).device)
        destination.update({prefix + name: tensor for name, tensor in stored.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if fault := self._prepare_state(state_dict, prefix):
            args[-1].append(fault)
            return
        with torch.no_grad():
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """Make a state ready for PyTorch to load, or say why it does not fit.

        Scales of any float dtype become float32. Codes of another dtype are refused: a cast would corrupt them. So are
        other settings: if the module took them, a captured graph would keep the old ones.
        """
        other_settings = take_settings(state_dict, prefix, self._settings(), self._is_equivalent)
        for name, held in (*self.named_buffers(recurse=False), *self.named_parameters(recurse=False)):
            if not isinstance(given := state_dict.get(prefix + name), Tensor):
                continue
            if name in self._buffers and given.dtype != held.dtype:
                if not given.is_floating_point() or held.dtype != torch.float32:
                    return f"{prefix}{name} must be {held.dtype}, got {given.dtype}"
                given = given.float()
            if given.shape != held.shape:
                return f"{prefix}{name} must be of shape {list(held.shape)}, got {list(given.shape)}"
            state_dict[prefix + name] = given.contiguous()
        return other_settings


def keeping_dtypes(module: nn.Module, fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap the `fn` of `Module._apply`, so that it moves the module's own buffers and does not cast them."""
    stored = [buffer for buffer in module._buffers.values() if buffer is not None]

    def convert(tensor: Tensor) -> Tensor:
        converted = fn(tensor)
        if converted.dtype != tensor.dtype and any(tensor is buffer for buffer in stored):
            return tensor.to(converted.device)
        return converted

    return convert

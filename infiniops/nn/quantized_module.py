"""What every module with quantized weights shares."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..config import ConfigLike, QuantizationConfig
from ..utils.checks import FP8


class QuantizedModule(nn.Module):
    """A module whose buffers are codes and scales, which no cast may touch."""

    schemes: ClassVar[tuple[str, ...]]
    """Those that it can hold; the first is its default."""

    @classmethod
    def _load_config(cls, caller: str, config: ConfigLike | None) -> QuantizationConfig:
        config = QuantizationConfig(cls.schemes[0]) if config is None else QuantizationConfig.load(config)
        if config.scheme not in cls.schemes:
            raise ValueError(f"{caller}: the config's scheme must be {' or '.join(cls.schemes)}, got {config.scheme}")
        return config

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        """A layer with its own copy of one of `world_size` equal slices, in which no weight changes.

        `dim` 0 splits the outputs. `dim` 1 splits the inputs: each shard takes its slice of them, the results add up to
        the whole layer's, and only rank 0 has the bias. Scales that are found for each token are then found for each
        slice of it, so the sum differs from the whole by the activations' rounding, which is no coarser.
        """
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(keeping_dtypes(self, fn), recurse)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch cannot unpickle an fp8 tensor, so such buffers travel as bytes."""
        buffers = self.named_buffers(recurse=False)
        as_bytes = {name: each.view(torch.uint8) for name, each in buffers if each.dtype == FP8}
        return dict(super().__getstate__()) | {"_buffers": self._buffers | as_bytes, "fp8_buffers": list(as_bytes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in vars(self).pop("fp8_buffers"):
            self.register_buffer(name, self.get_buffer(name).view(FP8))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if fault := self._prepare_state(state_dict, prefix):
            args[-1].append(fault)
            return
        with torch.no_grad():
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """Make a state ready for PyTorch to load, or say why it does not fit.

        Scales of any float dtype become float32. Codes of another dtype are refused: a cast would corrupt them.
        """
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
        return None


def keeping_dtypes(module: nn.Module, fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`fn` of `Module._apply`, which moves the module's own buffers and does not cast them."""
    stored = [buffer for buffer in module._buffers.values() if buffer is not None]

    def convert(tensor: Tensor) -> Tensor:
        converted = fn(tensor)
        if converted.dtype != tensor.dtype and any(tensor is buffer for buffer in stored):
            return tensor.to(converted.device)
        return converted

    return convert

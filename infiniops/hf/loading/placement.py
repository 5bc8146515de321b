"""Says on which device each module of a loaded model goes."""

from collections.abc import Mapping
from typing import Any

import torch

from ...device import resolve_device
from .internals import inputs_that_stay


class Placement:
    """A `device_map` of one device or several GPUs. A layer is packed for its device, so none can be offloaded."""

    def __init__(self, device_map: Mapping[str, Any]) -> None:
        on_disk = [name for name, device in device_map.items() if device == "disk"]
        self._devices = {name: resolve_device(device) for name, device in device_map.items() if name not in on_disk}
        self._is_split = len(set(self._devices.values())) > 1
        on_host = [name for name, device in self._devices.items() if device.type in ("cpu", "meta") and self._is_split]
        if offloaded := on_disk or on_host:
            raise NotImplementedError(
                f"the device_map offloads {offloaded[0] or 'the model'} to the {'disk' if on_disk else 'CPU'}, which "
                "InfiniOps' layers do not support. Give it more GPU memory or a smaller scheme, or use device_map='cpu'"
            )

    @property
    def is_cpu(self) -> bool:
        return all(device.type == "cpu" for device in self._devices.values())

    def device_of(self, name: str) -> torch.device:
        """Return the device of the innermost module that holds `name`."""
        holders = [each for each in self._devices if not each or f"{name}.".startswith(f"{each}.")]
        if not holders:
            raise ValueError(f"the device_map gives no device for {name}")
        return self._devices[max(holders, key=len)]

    def move(self, model: Any) -> None:
        """Move what is still on the host. Across several GPUs, `accelerate`'s hooks then carry the activations."""
        if not self._is_split:
            model.to(next(iter(self._devices.values())))
            return
        from accelerate import dispatch_model  # `transformers` has checked for it, as it does for any `device_map`.

        device_map = {name: each.index if each.type == "cuda" else str(each) for name, each in self._devices.items()}
        dispatch_model(model, device_map, skip_keys=inputs_that_stay(model))

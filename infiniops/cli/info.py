"""`infiniops info`."""

from importlib.metadata import version

import torch

from ..backend import Registry
from ..device import describe_device
from ..runtime.discovery import installed_backends, load_backend
from ..runtime.dispatch import forced_backend


def info() -> None:
    """Show the devices, and which backends run on each or why not."""
    print(f"InfiniOps {version('infiniops')}, PyTorch {torch.__version__}")
    if forced := forced_backend():
        print(f"INFINIOPS_BACKEND forces {forced}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    gpus = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    for device in (torch.device("cpu"), *gpus):
        description = describe_device(device)
        print(f"\n{description}" if device.type == "cpu" else f"\n{device}: {description}")
        for name in installed_backends():
            registry = load_backend(name, description)
            print(f"  {name:<10}", f"no: {registry}" if isinstance(registry, str) else f"yes: {_contents(registry)}")
    if not gpus:
        print("\nPyTorch sees no GPU.")


def _contents(registry: Registry) -> str:
    return "; ".join([", ".join(registry.implementations), *(f"layout {each.name}" for each in registry.layouts)])

"""`infiniops info`."""

from importlib.metadata import version

import torch

from ..device import describe_device
from ..discovery import installed_backends, load_backend
from ..dispatch import forced_backend


def info() -> None:
    """Show the devices, and which backends run on each or why not."""
    print(f"InfiniOps {version('infiniops')}, PyTorch {torch.__version__}")
    if forced := forced_backend():
        print(f"INFINIOPS_BACKEND forces {forced}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        description = describe_device(device)
        print(f"\n{description}" if device.type == "cpu" else f"\n{device}: {description}")
        for name in installed_backends():
            registry = load_backend(name, description)
            serves = f"no: {registry}" if isinstance(registry, str) else f"yes: {', '.join(registry.implementations)}"
            print(f"  {name:<10} {serves}")
    if not gpus:
        print("\nPyTorch sees no GPU.")

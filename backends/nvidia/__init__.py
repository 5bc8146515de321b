"""Triton kernels for NVIDIA's GPUs from Ampere on, and for AMD's gfx942.

With TRITON_INTERPRET=1 they also run, slowly, on CPU tensors.
"""

import os

from infiniops.backend import Backend, needs_ampere
from infiniops.device import Device


def _declines(device: Device) -> str | None:
    if device.vendor == "amd":
        return None if device.architecture == 94 else "runs on no AMD GPU but gfx942"
    if device.vendor == "nvidia":
        return needs_ampere(device)
    interpreted = device.kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return None if interpreted else "runs only on an NVIDIA or AMD GPU"


NVIDIA = Backend(f"{__name__}.registry", _declines)

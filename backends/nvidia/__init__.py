"""Triton kernels for NVIDIA GPUs from Ampere on. With TRITON_INTERPRET=1 they also run, slowly, on CPU tensors."""

import os

from infiniops.backend import Backend, needs_ampere
from infiniops.device import Device


def _declines(device: Device) -> str | None:
    return None if device.kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1" else needs_ampere(device)


NVIDIA = Backend(f"{__name__}.registry", _declines)

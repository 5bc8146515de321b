"""The description of a device: the only place that asks the hardware."""

import platform
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

DeviceLike = torch.device | str | int


@dataclass(frozen=True)
class Device:
    """The facts about the hardware that may decide an implementation, a tiling or a layout."""

    kind: str
    """PyTorch's device type, such as "cpu" or "cuda"."""
    name: str
    vendor: str = ""
    """The vendor is "nvidia" or "amd" if the kind is "cuda", and empty otherwise."""
    architecture: int = 0
    """The compute capability: 90 for sm_90."""
    sm_count: int = 1
    shared_memory: int = 0
    """The most bytes of shared memory that one block may opt in to."""
    instruction_set: str = ""
    """A CPU's vector instructions: "amx", "avx512_vnni", "avx_vnni", "avx2" or "neon_dot", or else empty."""

    @property
    def has_fp8(self) -> bool:
        """Whether it has instructions for fp8. Without them, kernels decode the bytes themselves."""
        return self.vendor == "nvidia" and self.architecture >= 89

    @property
    def has_clusters(self) -> bool:
        """Whether it has thread block clusters, and with them distributed shared memory."""
        return self.vendor == "nvidia" and self.architecture >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether it has wgmma, Hopper's warpgroup MMA instruction, which later architectures dropped."""
        return self.vendor == "nvidia" and self.architecture == 90

    def __str__(self) -> str:
        if self.vendor != "nvidia":
            return f"{self.kind} ({', '.join(filter(None, (self.name, self.instruction_set)))})"
        return f"{self.name} (sm_{self.architecture}, {self.sm_count} SMs, {self.shared_memory // 1024} KB shared)"


def resolve_device(device: DeviceLike | None) -> torch.device:
    """Return the device that a user means, with its index. None means the current GPU, or the CPU if there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not isinstance(device, DeviceLike):
        raise TypeError(f"device must be a torch.device, a string or an index, got {device!r:.100}")
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"unknown device {device!r}; expected one such as 'cpu', 'cuda' or 'cuda:1'") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device '{device}' needs a GPU that is not there: PyTorch sees {count or 'none'}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


@cache
def describe_device(device: torch.device) -> Device:
    """Describe a tensor's device."""
    if device.type == "cpu":
        return Device("cpu", platform.machine(), instruction_set=_instruction_set())
    if device.type != "cuda":
        return Device(device.type, str(device))
    gpu: Any = torch.cuda.get_device_properties(device)
    return Device(
        kind="cuda",
        name=gpu.name,
        vendor="amd" if torch.version.hip else "nvidia",
        architecture=10 * gpu.major + gpu.minor,
        sm_count=gpu.multi_processor_count,
        shared_memory=gpu.shared_memory_per_block if torch.version.hip else gpu.shared_memory_per_block_optin,
    )


def _instruction_set() -> str:
    """On x86 it is no wider than PyTorch's own, which the variable ATEN_CPU_CAPABILITY can lower."""
    has, widest = torch.cpu.get_capabilities().get, torch.backends.cpu.get_cpu_capability()
    if widest == "AVX512" and has("avx512_vnni"):
        return "amx" if has("amx_int8") and has("amx_bf16") and sys.platform == "linux" else "avx512_vnni"
    if widest in ("AVX512", "AVX2") and has("f16c"):
        return "avx_vnni" if has("avx_vnni") else "avx2"
    return "neon_dot" if has("dot") else ""

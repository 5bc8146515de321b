"""The memory floor: the time of a kernel that does nothing but read."""

from typing import NamedTuple

import torch

from .cold_copies import cold_bytes
from .timing import time_calls


class Floor(NamedTuple):
    latency_us: float
    gigabytes_per_second: float

    def microseconds(self, nbytes: int) -> float:
        return self.latency_us + nbytes / self.gigabytes_per_second / 1e3

    def __str__(self) -> str:
        return f"{self.latency_us:.2f} µs + bytes / {self.gigabytes_per_second:.0f} GB/s"


def measure_floor(device: torch.device) -> Floor:
    """Take the latency from a one-element kernel, and the bandwidth from a sum long enough to hide its launch."""
    small = torch.ones(1, device=device)
    large = torch.ones(cold_bytes(device) * (8 if device.type == "cuda" else 2) // small.itemsize, device=device)
    times = time_calls({"latency": [small.neg_], "read": [large.sum]}, device)
    return Floor(times["latency"], large.nbytes / times["read"] / 1e3)

"""Running a command alone, or as one of the ranks that torchrun starts."""

import gc
import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..device import resolve_device


class Rank(NamedTuple):
    device: torch.device
    mesh: DeviceMesh | None = None

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which alone reads the standard input and prints."""
        return self.mesh is None or self.mesh.get_local_rank() == 0


def run_on_rank(device: str | None, command: Callable[[Rank], None]) -> None:
    where = resolve_device(device)
    if "LOCAL_RANK" not in os.environ:
        command(Rank(where))
        return
    if where.type == "cuda":
        if device not in (None, "cuda"):
            raise ValueError(f"under torchrun each rank takes its own GPU, not {device}: set CUDA_VISIBLE_DEVICES")
        where = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(where)
    # Loading a model imports this module. If a group exists by then, the module's default arguments keep it alive for
    # good, and one of its gloo threads can abort the process as it exits.
    import_module("torch.distributed.nn.functional")
    dist.init_process_group(dist.get_default_backend_for_device(where))
    command(Rank(where, init_device_mesh(where.type, (dist.get_world_size(),))))
    # Destroying an NCCL group waits until every CUDA graph with a collective is freed. This is not in a `finally`,
    # because an exception's traceback would keep those graphs alive.
    gc.collect()
    dist.destroy_process_group()

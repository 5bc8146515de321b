"""Running a command alone, or as one of the ranks that torchrun starts."""

import gc
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..device import resolve_device


class Place(NamedTuple):
    device: torch.device
    mesh: DeviceMesh | None = None

    @property
    def speaks(self) -> bool:
        return self.mesh is None or self.mesh.get_local_rank() == 0


def run_in_place(device: str | None, command: Callable[[Place], None]) -> None:
    where = resolve_device(device)
    if "LOCAL_RANK" not in os.environ:
        command(Place(where))
        return
    if where.type == "cuda":
        if device not in (None, "cuda"):
            raise ValueError(f"under torchrun each rank takes its own GPU, not {device}: set CUDA_VISIBLE_DEVICES")
        where = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(where)
    dist.init_process_group(dist.get_default_backend_for_device(where))
    command(Place(where, init_device_mesh(where.type, (dist.get_world_size(),))))
    # NCCL's end waits for every graph that holds a collective to be freed. After an error, its traceback keeps them.
    gc.collect()
    dist.destroy_process_group()

"""The launcher of rotate_and_cache.cu, and the arguments of rotary.cuh, which rotate_and_attend.cu also uses."""

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.rotate_and_cache import RotateAndCache
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import dtype_of, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, cached_kernel
from .write_kv_cache import WARPS, write_fields, write_settings


def rotate_and_cache(plan: Plan, call: Call, operands: RotateAndCache, out: Tensor) -> None:
    (tokens, heads, _), settings = out.shape, rotation_settings(operands, out)
    kernel = cached_kernel("elementwise/rotate_and_cache", call.device, 32 * WARPS, WARPS=WARPS, **settings)
    tasks = tokens * (heads + 2 * operands.write.key.shape[1])
    kernel.plan(plan, ceil_div(tasks, WARPS), *rotation_fields(operands, out))


def rotation_settings(rotation: RotateAndCache, out: Tensor) -> dict[str, Setting]:
    heads = rotation.query, rotation.cos, rotation.sin, rotation.q_norm, rotation.k_norm, out
    return write_settings(rotation.write, *heads) | {
        "CosSin": rotation.cos.dtype,
        "QueryNorm": dtype_of(rotation.q_norm),
        "KeyNorm": dtype_of(rotation.k_norm),
        "QUERY_NORM": rotation.q_norm is not None,
        "KEY_NORM": rotation.k_norm is not None,
    }


def rotation_fields(rotation: RotateAndCache, out: Tensor) -> tuple[Field, ...]:
    """Return the fields of a `Rotation`."""
    return (
        *(*view(rotation.query), *view(rotation.cos), *view(rotation.sin)),
        *(*view(rotation.q_norm), *view(rotation.k_norm), out, out.shape[1]),
        *(*write_fields(rotation.write), float(rotation.eps)),
    )

"""Every overload in `torch.ops.infiniops` keeps to its schema, and traces as it runs."""

import pytest
import torch
import torch.distributed as dist
from support import DEFAULT_DISPATCH, FP8

from infiniops import W4Weight

OVERLOADS = sorted(
    name.removeprefix("infiniops::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("infiniops::")
)

APART = ("_checked_slots", "all_reduce_", "_refuse_backward")  # The last can only raise.


def samples(device):
    """A value for each parameter of any operator. A key with an operator's name in front is for that one alone."""

    def normal(*shape, dtype=torch.float32):
        return (3 * torch.randn(shape, device=device)).to(dtype)

    def indices(*values):
        return torch.tensor(values, device=device)

    weight, x = W4Weight.quantize(normal(32, 128)), normal(3, 128, dtype=torch.float16)
    heads = {name: normal(3, 2, 64, dtype=torch.float16) for name in ("query", "key", "value")}
    caches = {name: normal(4, 16, 2, 64, dtype=torch.int8) for name in ("key_cache", "value_cache")}
    return {
        **dict.fromkeys(("x", "input", "residual", "gate"), x),
        **dict.fromkeys(("addend", "up"), -x),
        **dict.fromkeys(("scale", "block", "input_scale", "zero_point_a", "order", "activation", "k_norm"), None),
        **{"a": normal(3, 128, dtype=torch.int8), "b": normal(32, 128, dtype=torch.int8).T, "bias": normal(32)},
        **{"scale_a": normal(3), "scale_b": normal(32), "out_dtype": torch.float16, "fast_accum": False},
        **{"grouped_scaled_mm.b": normal(2, 32, 128, dtype=torch.int8).mT, "grouped_scaled_mm.scale_b": normal(2, 32)},
        **{"m_sizes": indices(2, 1), "weight_scale": normal(32), "add_rms_norm.weight": normal(128), "eps": 1e-6},
        **{"weight": normal(32, 128, dtype=torch.int8), "linear_fp8.weight": normal(32, 128, dtype=FP8)},
        **{"codes": weight.codes, "scales": weight.scales, "zeros": weight.zeros},
        **{"n": 32, "group_size": 128, "layout": weight.layout},
        **{**heads, **caches, "seq_lens": indices(9, 0, 30), "block_table": indices([0, 1], [2, 2], [3, 1])},
        **{"attention_decode.scale": 0.01, "window": 20, "softcap": 5.0, "sinks": normal(2), "alibi_slopes": normal(2)},
        **{"k_scale": normal(4, 16, 2).abs(), "v_scale": normal(2).abs(), "k_factor": 1.0, "v_factor": 1.0},
        **{"slots": indices(5, -1, 63), "capacity": 64, "dtype": torch.int8},
        **{"cos": normal(3, 64), "sin": normal(3, 64), "q_norm": normal(64)},
    }


def overload_and_arguments(name, device):
    operator, _, variant = name.partition(".")
    overload, values = getattr(getattr(torch.ops.infiniops, operator), variant or "default"), samples(device)
    if variant == "out":
        default, arguments = overload_and_arguments(operator, device)
        values["out"] = torch.zeros_like(default(*arguments))
    if name in ("add_rms_norm", "add_rms_norm.out"):
        values["addend"] = None
    values |= {key.removeprefix(f"{operator}."): value for key, value in values.items() if "." in key}
    return overload, tuple(values[parameter.name] for parameter in overload._schema.arguments)


@DEFAULT_DISPATCH
@pytest.mark.parametrize("name", [name for name in OVERLOADS if name not in APART])
def test_opcheck(device, name, monkeypatch):
    allclose = torch.allclose  # With it opcheck looks for changed inputs, and it does not take fp8.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    torch.library.opcheck(*overload_and_arguments(name, device))


def test_opcheck_of_the_check_that_only_the_cpu_makes():
    torch.library.opcheck(*overload_and_arguments("_checked_slots", "cpu"))


def test_opcheck_of_the_sum_over_ranks():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.library.opcheck(torch.ops.infiniops.all_reduce_, (torch.ones(3), dist.group.WORLD.group_name))
    finally:
        dist.destroy_process_group()

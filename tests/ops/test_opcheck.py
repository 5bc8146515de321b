"""Every overload in `torch.ops.infiniops` keeps to its schema, and traces as it runs.

An operator's overloads take their arguments from its conformance cases, so a new operator adds nothing here.
"""

import pytest
import torch
import torch.distributed as dist
from support import DEFAULT_DISPATCH
from torch.utils._python_dispatch import TorchDispatchMode

import infiniops.nn.linear_16bit  # noqa: F401 (it defines an overload, and is otherwise imported with a model)
from infiniops.conformance import OPERATORS, SEEDS, make_case
from infiniops.conformance.schemes import reached_operators

OVERLOADS = sorted(
    name.removeprefix("infiniops::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("infiniops::")
)
PUBLIC_OVERLOADS = [name for name in OVERLOADS if name.partition(".")[0] in OPERATORS]
# No case reaches `linear` while every scheme has an operator of its own, so formats/test_new_format.py checks it too.
REACHED = set().union(*map(reached_operators, OPERATORS))
REACHED_OVERLOADS = [name for name in PUBLIC_OVERLOADS if name.partition(".")[0] in REACHED]
MOST_ELEMENTS = 200_000


class CallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.arguments[overload] = args
        return overload(*args, **kwargs or {})


def find_overload(name):
    operator, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.infiniops, operator), variant or "default")


def sample_arguments(name, device):
    """Record the arguments from the first small case that calls the overload and has results with no NaN."""
    overload, (operator, _, variant) = find_overload(name), name.partition(".")
    if variant == "out":
        arguments = sample_arguments(operator, device)
        place = [parameter.name for parameter in overload._schema.arguments].index("out")
        return (*arguments[:place], torch.zeros_like(find_overload(operator)(*arguments)), *arguments[place:])
    for seed in SEEDS:
        case = make_case(operator, seed, device)
        if not all(each.exact.isfinite().all() for each in case.expected):
            continue
        with CallRecorder() as recorder:
            case.run()
        arguments = recorder.arguments.get(overload, ())
        sizes = [each.numel() for each in arguments if isinstance(each, torch.Tensor)]
        if sizes and min(sizes) > 0 and sum(sizes) <= MOST_ELEMENTS:
            return arguments
    pytest.fail(f"no small conformance case of {operator} calls torch.ops.infiniops.{name}")


@pytest.fixture(autouse=True)
def _allclose_takes_fp8(monkeypatch):
    """opcheck looks for changed inputs with `torch.allclose`, which has no fp8 kernel."""
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))


@DEFAULT_DISPATCH
@pytest.mark.parametrize("name", REACHED_OVERLOADS)
def test_opcheck(device, name):
    torch.library.opcheck(find_overload(name), sample_arguments(name, device))


def test_every_internal_overload_has_a_test_below():
    tested = {"_write_to_new_page", "_checked_slots", "all_reduce_", "_linear_16bit", "_linear_16bit.out"}
    tested |= {"_checked_last_slots"}
    assert set(OVERLOADS) - set(PUBLIC_OVERLOADS) == tested | {"_refuse_backward"}  # That one can only raise.


@DEFAULT_DISPATCH
def test_opcheck_of_the_compiled_cache_write(device):
    key, value = torch.randn(2, 3, 2, 64, device=device).half()
    k_scale, v_scale = torch.ones(4, 16, 2, device=device), torch.rand(2, device=device) + 0.5
    torch.library.opcheck(find_overload("_write_to_new_page"), (key, value, torch.int8, k_scale, v_scale, 1.0, 1.0))


def test_opcheck_of_the_slot_check():
    torch.library.opcheck(find_overload("_checked_slots"), (torch.tensor([5, -1, 63]), 64))


def test_opcheck_of_the_check_of_last_slots():
    torch.library.opcheck(find_overload("_checked_last_slots"), sample_arguments("rotate_and_attend", "cpu"))


def test_opcheck_of_the_16bit_linear():
    arguments = torch.randn(3, 40), torch.randn(20, 40).bfloat16(), torch.randn(20)
    torch.library.opcheck(find_overload("_linear_16bit"), arguments)
    torch.library.opcheck(find_overload("_linear_16bit.out"), (*arguments, torch.zeros(3, 20)))


def test_opcheck_of_the_all_reduce():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.library.opcheck(find_overload("all_reduce_"), (torch.ones(3), dist.group.WORLD.group_name))
    finally:
        dist.destroy_process_group()

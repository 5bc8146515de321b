"""The implementations that are timed. Installed backends join by themselves; a peer library needs a line below."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from ..conformance import implements
from ..device import describe_device
from ..runtime.discovery import installed_backends, load_backend
from ..runtime.dispatch import choose, forced_backend, use_backend
from ..utils.messages import unknown
from .cases.workloads import WORKLOADS
from .problems.problem import Entry, Problem

DEFAULT_DISPATCH = "infiniops"


class Role(Enum):
    OURS = auto()
    PEER = auto()
    CONTEXT = auto()
    """It is shown for comparison but is never the best peer, because it solves a different problem."""


class Contender(NamedTuple):
    name: str
    role: Role
    enter: Callable[[Problem], Entry | list[Entry]]
    """A list holds several forms of one kernel, of which the fastest is timed."""
    declines: Callable[[str, torch.device], str | None] = lambda workload, device: None
    """Says why it cannot run a workload on a device, or returns None."""


class Library(NamedTuple):
    """Another library. Its adapter, `adapters/<name>.py`, is imported on first use and has a function `enter`."""

    module: str
    workloads: tuple[str, ...]
    role: Role = Role.PEER


_GEMMS = tuple(name for name, each in WORKLOADS.items() if "n" in each.dimensions and name != "add_rms_norm_linear")
_FULL_DECODES = ("decode_bf16", "decode_fp8", "decode_bf16_shaped", "decode_fp8_shaped")
_PAGED_DECODES = (
    *_FULL_DECODES,
    *(f"decode_{cache}_{form}" for cache in ("bf16", "fp8") for form in ("4_tokens", "skewed", "window")),
)
_PREFILLS = tuple(name for name, workload in WORKLOADS.items() if workload.operator == "attention_prefill")

LIBRARIES = {
    "pytorch": Library("torch", ("w4", "int8", "fp8", "fp8_exact", "fp8_block", "grouped_fp8")),
    "humming": Library("humming", ("w4", "int8", "fp8", "linear_int8", "linear_fp8", "grouped_fp8")),
    "mslk": Library("mslk", ("w4", "fp8", "fp8_exact", "grouped_fp8")),
    "gemlite": Library("gemlite", ("w4", "int8", "fp8", "linear_int8", "linear_fp8")),
    "deepgemm": Library("deep_gemm", ("fp8", "fp8_exact", "fp8_block", "grouped_fp8", "grouped_fp8_block")),
    "machete": Library("vllm", ("w4",)),
    "marlin": Library("vllm", ("w4",)),
    "cutlass": Library("vllm", ("int8", "fp8", "fp8_block", "linear_int8", "linear_fp8")),
    "flashinfer": Library("flashinfer", _PAGED_DECODES),
    "flashinfer_xqa": Library("flashinfer", _PAGED_DECODES),
    "flash_attention_3": Library("vllm", (*_PAGED_DECODES, *_PREFILLS)),
    "flash_mla": Library("vllm", ("mla_bf16", "mla_fp8")),
    "vllm_experts": Library("vllm", ("moe_w4a16", "moe_mxfp4", "moe_fp8_block")),
    "vllm_triton_experts": Library("vllm", ("moe_mxfp4",)),
    "vllm_humming_experts": Library("vllm", ("moe_w4a16", "moe_mxfp4")),
    "bf16": Library("torch", (*_GEMMS, *_FULL_DECODES, "prefill_bf16", "prefill_bf16_shaped"), Role.CONTEXT),
}


def all_contenders() -> dict[str, Contender]:
    libraries = [
        Contender(name, library.role, partial(_enter_library, name), partial(_library_declines, name))
        for name, library in LIBRARIES.items()
    ]
    taken = {DEFAULT_DISPATCH, *LIBRARIES}
    backends = [
        Contender(
            f"{name}_backend" if name in taken else name,
            Role.OURS,
            partial(_enter_backend, name),
            partial(_backend_declines, name),
        )
        for name in installed_backends()
    ]
    return {
        each.name: each for each in (Contender(DEFAULT_DISPATCH, Role.OURS, _enter_dispatch), *backends, *libraries)
    }


def select_contenders(names: Sequence[str], device: torch.device) -> list[Contender]:
    """Return the named contenders, or else all. On an accelerator that leaves out `reference`, which is too slow."""
    contenders = all_contenders()
    for name in names:
        if name not in contenders:
            raise ValueError(unknown("contender", name, contenders))
    default = [name for name in contenders if name != "reference" or device.type == "cpu"]
    return [contenders[name] for name in dict.fromkeys(names or default)]


def _enter_dispatch(problem: Problem) -> Entry:
    entry = problem.entry()
    call = problem.describe(entry)
    return entry._replace(note=f"on {choose(call, forced_backend()).backend}")


def _enter_backend(name: str, problem: Problem) -> Entry:
    with use_backend(name):
        entry = problem.entry()

    def forced(*operands: Any) -> Any:
        with use_backend(name):
            return entry.function(*operands)

    return entry._replace(function=forced)


def _backend_declines(name: str, workload: str, device: torch.device) -> str | None:
    registry, operator = load_backend(name, describe_device(device)), WORKLOADS[workload].operator
    if isinstance(registry, str):
        return registry
    return None if implements(registry, operator) else f"does not implement {operator}"


def _enter_library(name: str, problem: Problem) -> Entry | list[Entry]:
    entered: Entry | list[Entry] = import_module(f".adapters.{name}", __package__).enter(problem)
    return entered


def _library_declines(name: str, workload: str, device: torch.device) -> str | None:
    library = LIBRARIES[name]
    if find_spec(library.module) is None:
        return "is not installed"
    if library.module != "torch" and describe_device(device).vendor != "nvidia":
        return "runs only on an NVIDIA GPU"
    return _import_failure(name) if workload in library.workloads else "has no adapter for this workload"


@cache
def _import_failure(name: str) -> str | None:
    try:
        import_module(f".adapters.{name}", __package__)
    except Exception as error:  # One broken peer must leave the others working.
        return f"failed to import ({type(error).__name__}: {error})"
    return None

"""Writes the regular expressions by which a compressed-tensors config names layers that only vLLM has."""

import re
from collections.abc import Collection

from ...config import LayerScheme
from ...config.parsers.compressed_tensors import FUSED_MARK

_PREFIXES = r"(model\.|language_model\.)*"
"""Engines order these differently, and do not rename inside a regular expression."""

_FUSED_NAMES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
"""Some of vLLM's models fuse these without telling its config reader, which then looks for the fused name."""


def experts_target(stored_name: str) -> str:
    """Return the target for all of a module's matrices.

    It requires an expert's number, because compressed-tensors 0.17 would try to quantize the module's `act_fn`. The `*`
    stands for that number when the target is read back as a pattern of a `QuantizationConfig`.
    """
    return rf"re:{_PREFIXES}{_escaped(stored_name)}\.[\d*].*"


def fused_targets(names: Collection[str]) -> list[str]:
    """Return targets for the layers that vLLM fuses from these alone.

    Each covers all the blocks, because compressed-tensors logs a warning for each target that it does not find.
    """
    known, numbers = set(names), dict[tuple[str, str], list[str]]()
    for name in names:
        parent, _, last = name.rpartition(".")
        for fused, parts in _FUSED_NAMES.items():
            is_whole = last == parts[0] and all(f"{parent}.{part}" in known for part in parts)
            if is_whole and not re.search(r"\.experts\.\d+$", parent):
                before, number, after = re.split(r"((?<=\.)\d+(?=\\)|$)", _escaped(f"{parent}.{fused}"), maxsplit=1)
                numbers.setdefault((before, after), []).append(number)
    targets = [
        f"{FUSED_MARK}{_PREFIXES}{before}({'|'.join(each)}){after}$" for (before, after), each in numbers.items()
    ]
    # `transformers` would decode the routed experts by the group of an expression that spells out `shared_experts`.
    return [target.replace("experts", "expert[s]") for target in targets]


def with_fused_targets(schemes: dict[str, LayerScheme]) -> dict[str, LayerScheme]:
    """Add the fused layers whose parts have one scheme."""
    names: dict[LayerScheme, list[str]] = {}
    for name, scheme in schemes.items():
        names.setdefault(scheme, []).append(name)
    return schemes | {target: scheme for scheme, each in names.items() for target in fused_targets(each)}


def _escaped(name: str) -> str:
    return re.escape(re.sub(f"^{_PREFIXES}", "", name))

"""Chooses how a model's experts are named and described in a saved checkpoint."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from ...config import LayerScheme
from ...utils.checks import FLOATS
from ..architecture.meta_model import MetaModel
from .targets import experts_target


def fits_gpt_oss_format(meta: MetaModel, schemes: Mapping[str, str]) -> bool:
    """Whether the experts are as gpt-oss publishes them, and any other quantized module, by `schemes`, is MXFP4 too."""
    forms = meta.experts.values()
    return (
        bool(forms)
        and schemes == dict.fromkeys([*meta.experts, *schemes], "mxfp4")
        and all(each.interleaved and each.has_bias for each in forms)
        and not any(each.hidden_size % 32 or each.intermediate_size % 32 for each in forms)
    )


def float_routers(tensors: Mapping[str, Tensor], stored_names: Iterable[str]) -> list[str]:
    """Return the float matrices beside the experts. A router is a linear layer to vLLM, but not to `transformers`."""
    blocks = tuple(f"{name.rpartition('.')[0]}." for name in stored_names)
    weights = {key.removesuffix(".weight"): each for key, each in tensors.items() if key.endswith(".weight")}
    return [
        name for name, each in weights.items() if name.startswith(blocks) and each.ndim == 2 and each.dtype in FLOATS
    ]


def schemes_by_target(schemes: dict[str, LayerScheme], stored_names: Mapping[str, str]) -> dict[str, LayerScheme]:
    """List each module of experts once if its matrices are alike. `transformers` too looks for such an expression."""
    targets, by_module = {}, dict[str, dict[str, LayerScheme]]()
    for name, scheme in schemes.items():
        if (module := name.rsplit(".", 2)[0]) in stored_names:
            by_module.setdefault(module, {})[stored_names[module] + name.removeprefix(module)] = scheme
        else:
            targets[name] = scheme
    for module, matrices in by_module.items():
        first, *others = set(matrices.values())
        targets |= matrices if others else {experts_target(stored_names[module]): first}
    return targets

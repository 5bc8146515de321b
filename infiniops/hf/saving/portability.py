"""Why `transformers` or vLLM would refuse a checkpoint of ours, or load it wrongly."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict

from transformers.pytorch_utils import Conv1D

from ...checkpoints.compressed_scheme import Scheme
from ...checkpoints.compressed_writer import written_group_size
from ...config import QuantizationConfig
from ..architecture.meta_model import MetaModel
from ..architecture.model_classes import left_in_floating_point

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
)
"""vLLM makes one layer, with one scheme, of each group."""


def check_portable(meta: MetaModel, schemes: Mapping[str, Scheme], layers: Collection[str]) -> None:
    """`layers` are all the linear ones in the checkpoint, and `schemes` are those of the quantized ones."""
    if schemes and (obstacle := next(_obstacles(meta, schemes, layers), None)):
        raise NotImplementedError(
            f"hf.save: {obstacle}; portable=False (--no-portable) writes it for InfiniOps to read"
        )


def check_plan_portable(meta: MetaModel, config: QuantizationConfig) -> None:
    """As `check_portable` would after the model was quantized by `config`, but with no weights."""
    spared, schemes = left_in_floating_point(meta.model), {}
    for name, (_, k) in meta.linears.items():
        if name not in spared and (each := config.for_layer(name)):
            groups = (
                (written_group_size(each.group_size, k), each.symmetric) if each.scheme.startswith("w4") else (-1, True)
            )
            schemes[name] = Scheme(each.scheme, "", *groups)
    check_portable(meta, schemes, meta.linears)


def joined_with(name: str) -> list[str]:
    """The names that the other layers of its group would have."""
    last = name.rpartition(".")[2]
    return [name.removesuffix(last) + each for group in _JOINED if last in group for each in group if each != last]


def _obstacles(meta: MetaModel, schemes: Mapping[str, Scheme], layers: Collection[str]) -> Iterator[str]:
    modules = dict(meta.model.named_modules())
    for name, scheme in schemes.items():
        if scheme.act_order:
            yield f"{name} is in act-order (g_idx), which compressed-tensors reads only up to version 0.18"
        if isinstance(modules.get(name), Conv1D):
            yield f"{name} is a Conv1D in its architecture, which compressed-tensors cannot quantize"
        for other in joined_with(name):
            if other in layers and schemes.get(other) != scheme:
                yield f"vLLM joins {name} with {other}, but {_difference(scheme, schemes.get(other))}"
    if rearranged := meta.first_rearranged(schemes):
        yield f"{rearranged} is published joined or split, and can be written only as the model holds it"
    for name, tensor in meta.state.items():
        if ".experts." in name and tensor.ndim == 3:
            yield f"{name} holds experts in floating point, where transformers expects quantized ones"


def _difference(first: Scheme, second: Scheme | None) -> str:
    if second is None or first.name != second.name:
        return f"the first is {first.name} and the second {second.name if second else 'in floating point'}"
    key, value = next((key, value) for key, value in asdict(first).items() if value != getattr(second, key))
    return f"the first has {key} {value} and the second {getattr(second, key)}"

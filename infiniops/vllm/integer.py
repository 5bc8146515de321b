"""The kernel classes for 4-bit and 8-bit integer weights with 16-bit activations: AWQ, GPTQ and compressed-tensors."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ..backend import ACT_ORDER, NO_OPTIONS, Gemm, scheme_options
from ..formats.integer import IntegerWeight
from ..formats.nibbles import unpack_words
from ..formats.w4 import W4Weight
from ..formats.w8 import W8Weight
from ..utils.checks import ACTIVATIONS
from .eligibility import backends_decline, groups_decline, load_format
from .interfaces import IntegerBase, has_act_order, replace_parameter, scalar_types
from .weight_only import WeightOnlyKernel


class _IntegerKernel(WeightOnlyKernel, IntegerBase):  # type: ignore[misc]
    format: ClassVar[type[IntegerWeight]]

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        """Both classes are in one list. A layer that is for the other one leaves no reason in the log."""
        if (config.weight_type.size_bits == 8) != (cls.format.bits == 8):
            return False, f"the weights are {config.weight_type}"
        return super().can_implement(config)

    @classmethod
    def declines(cls, config: Any) -> str | None:
        (k, n), act_order, bits = config.partition_weight_shape, has_act_order(config), cls.format.bits
        offset = "" if config.zero_points else f"b{2 ** (bits - 1)}"
        if config.weight_type != getattr(scalar_types, f"uint{bits}{offset}"):
            return f"the weights are {config.weight_type}, {'with' if config.zero_points else 'without'} zero points"
        if config.act_type not in ACTIVATIONS or config.out_type not in (None, config.act_type):
            return f"{bits}-bit weights have {config.act_type} activations"
        if reason := groups_decline(config.group_size, config.full_weight_shape[0] if act_order else k):
            return reason
        if act_order and load_format() == "dummy":
            return "dummy weights have no act-order to sort by"
        operator, options = ("linear_w4", NO_OPTIONS) if bits == 4 else ("linear", scheme_options(cls.format.scheme))
        options |= ACT_ORDER if act_order else NO_OPTIONS
        return backends_decline(operator, config.act_type, Gemm(n, k), options)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        weight = self._read(layer)
        if not self.config.zero_points and hasattr(layer, self.w_zp_name or ""):
            replace_parameter(layer, self.w_zp_name, None)  # Symmetric GPTQ stores zero points that are all alike.
        # vLLM deletes a symmetric layer's zero points at each reload, so ours need another name to keep their address.
        zeros = self.w_zp_name if self.config.zero_points else "infiniops_zeros"
        order = self.w_gidx_name if has_act_order(self.config) else None
        self.held.store(layer, weight, self.w_q_name, self.w_s_name, zeros, order)

    def _read(self, layer: nn.Module) -> IntegerWeight:
        """Codes are packed along the inputs, and zero points along the outputs.

        A row-parallel slice with act-order has the scales of all groups, and its `g_idx` counts from the first.
        """
        (k, n), bits = self.config.partition_weight_shape, self.format.bits
        codes = unpack_words(_by_output(layer, self.w_q_name), bits)[:, :k]
        zeros = unpack_words(_by_output(layer, self.w_zp_name).T, bits).T[:n] if self.config.zero_points else None
        g_idx = getattr(layer, self.w_gidx_name).data if has_act_order(self.config) else None
        scales = _by_output(layer, self.w_s_name)
        return self.format.from_codes(codes, scales, zeros, group_size=self.config.group_size, g_idx=g_idx)


class InfiniOpsW4LinearKernel(_IntegerKernel):
    format = W4Weight


class InfiniOpsW8LinearKernel(_IntegerKernel):
    format = W8Weight


def _by_output(layer: nn.Module, name: str) -> Tensor:
    """Return a parameter with the outputs first. Each checkpoint format has its own order, which vLLM tags."""
    parameter = getattr(layer, name)
    data: Tensor = parameter.data
    return data.T if parameter.output_dim else data

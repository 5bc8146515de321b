"""The kernel class for 4-bit weights: AWQ, GPTQ and compressed-tensors."""

from typing import Any

from torch import Tensor, nn

from ..backend import ACT_ORDER, NO_OPTIONS, Gemm
from ..formats.nibbles import unpack_nibbles
from ..formats.w4 import W4Weight
from ..ops.linear_w4 import linear_w4
from ..utils.checks import ACTIVATIONS
from . import record
from .eligibility import Kernel, backends_decline, load_format
from .interfaces import W4Base, has_act_order, replace_parameter, scalar_types


class InfiniOpsW4LinearKernel(Kernel, W4Base):  # type: ignore[misc]
    """The prepacked tensors replace the layer's parameters, so vLLM offloads and reloads them as it does its own."""

    _form: tuple[Any, ...] | None = None

    @classmethod
    def declines(cls, config: Any) -> str | None:
        (k, n), group_size, act_order = config.partition_weight_shape, config.group_size, has_act_order(config)
        if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
            return f"the weights are {config.weight_type}, {'with' if config.zero_points else 'without'} zero points"
        if config.act_type not in ACTIVATIONS or config.out_type not in (None, config.act_type):
            return f"4-bit weights have {config.act_type} activations"
        if group_size != -1 and group_size % 16:
            return f"the group size {group_size} is no multiple of 16"
        if group_size != -1 and (config.full_weight_shape[0] if act_order else k) % group_size:
            return f"the group size {group_size} does not divide a layer's inputs"
        if act_order and load_format() == "dummy":
            return "dummy weights have no act-order to sort by"
        return backends_decline("linear_w4", config.act_type, Gemm(n, k), ACT_ORDER if act_order else NO_OPTIONS)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        weight = self._read(layer).prepack()
        form = weight.layout, weight.group_size, {name: each.shape for name, each in weight.tensors.items()}
        if self._form not in (None, form):  # Compiled and captured graphs would go on reading the old form.
            raise ValueError("InfiniOps cannot reload a layer whose act-order now needs other padding: restart vLLM")
        self._form, self._layout, self._group_size = form, weight.layout, weight.group_size
        record.decided(form)

        if not self.config.zero_points and hasattr(layer, self.w_zp_name or ""):
            replace_parameter(layer, self.w_zp_name, None)  # Symmetric GPTQ stores zero points that are all 8.
        # vLLM deletes a symmetric layer's zero points at each reload, so ours need another name to keep their address.
        self._zeros_name = self.w_zp_name if self.config.zero_points else "infiniops_zeros"
        replace_parameter(layer, self.w_q_name, weight.codes)
        replace_parameter(layer, self.w_s_name, weight.scales)
        replace_parameter(layer, self._zeros_name, weight.zeros)
        self._order_name = self.w_gidx_name if has_act_order(self.config) else None
        if self._order_name:
            replace_parameter(layer, self._order_name, weight.order)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        k, n = self.config.partition_weight_shape
        codes, scales = getattr(layer, self.w_q_name), getattr(layer, self.w_s_name)
        zeros = getattr(layer, self._zeros_name)
        order = getattr(layer, self._order_name) if self._order_name else None
        return linear_w4(x, W4Weight(codes, scales, zeros, (n, k), self._group_size, self._layout, order), bias)

    def _read(self, layer: nn.Module) -> W4Weight:
        """Codes are packed along the inputs, and zero points along the outputs.

        A row-parallel slice with act-order has the scales of all groups, and its `g_idx` counts from the first.
        """
        k, n = self.config.partition_weight_shape
        codes = unpack_nibbles(_by_output(layer, self.w_q_name))[:, :k]
        zeros = unpack_nibbles(_by_output(layer, self.w_zp_name).T).T[:n] if self.config.zero_points else None
        g_idx = getattr(layer, self.w_gidx_name).data if has_act_order(self.config) else None
        scales = _by_output(layer, self.w_s_name)
        return W4Weight.from_codes(codes, scales, zeros, group_size=self.config.group_size, g_idx=g_idx)


def _by_output(layer: nn.Module, name: str) -> Tensor:
    """Return a parameter with the outputs first. Each checkpoint format has its own order, which vLLM tags."""
    parameter = getattr(layer, name)
    data: Tensor = parameter.data
    return data.T if parameter.output_dim else data

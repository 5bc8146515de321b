"""Cases for `add_rms_norm_linear`. An ordinary one has a few tokens and a model's sizes, which reach a fused kernel."""

import torch
from torch import Tensor

from ...backend import QuantizedWeight
from ...formats.schemes import FORMATS, QUANTIZED_ACTIVATIONS
from ...nn import functional
from ...utils.checks import ACTIVATIONS
from ..case import Case, Expected
from ..draw import Draw
from ..generator import case_generator
from .elementwise import exact_norm, expected_silu_mul, parameter_dtype
from .gemm import draw_group_size, exact_activations, expected_gemm, prepacked, with_exact_scales

_FUSED_SCHEMES = ("w4a16", "w4a16", "w8a8", "fp8", "float", "w8a16", "fp8a16", "mxfp4", "nvfp4")


@case_generator(large=("residual", "addend"))
def add_rms_norm_linear(draw: Draw) -> Case:
    ordinary = draw.sometimes("ordinary", 0.75)
    scheme = draw.pick("scheme", *(_FUSED_SCHEMES if ordinary else FORMATS))
    quantizes, gated = scheme in QUANTIZED_ACTIVATIONS, draw.sometimes("gated", 0.5)
    dtype = draw.pick("dtype", *((torch.bfloat16, torch.float16) if ordinary or quantizes else ACTIVATIONS))
    m = draw.pick("M", *((1, 1, 1, 2, 2, 3, 4) if ordinary else (0, 1, 2, 7, 33)))
    k = draw.pick("K", *((128, 1152, 2048, 4096, 4352) if ordinary else (1, 33, 256, 576)))
    n = draw.pick("N", *((16, 48, 160) if ordinary else (0, 7, 64))) * (1 + gated)

    residual, addend = _terms(draw, dtype, m, k, quantizes)
    norm_weight = draw.normal(k).to(dtype).to(parameter_dtype(draw, "norm_weight", dtype) if not quantizes else dtype)
    eps = 1e-6 if quantizes else draw.pick("eps", 1e-6, 0.3)
    total, lead = residual + addend, draw.pick("lead", (m,), (m,), (1, m))
    exact_x, sum_error = exact_activations(exact_norm(total.double(), norm_weight, eps).to(dtype), scheme)
    weight, exact_weight = _weight(draw, scheme, dtype, n, k, ordinary)
    bias = draw.normal(n).to(dtype) if draw.sometimes("bias", 0.4) else None
    exact_bias = torch.zeros(n) if bias is None else bias.double()
    expected = expected_gemm(exact_x.view(*lead, k), exact_weight, exact_bias, dtype, sum_error)

    terms = draw.place("residual", residual.view(*lead, k)), draw.place("addend", addend.view(*lead, k))
    operands = (
        *terms,
        draw.place("norm_weight", norm_weight),
        weight,
        None if bias is None else draw.place("bias", bias),
    )
    return draw.case(
        lambda: functional.add_rms_norm_linear(*operands, eps=eps, gated=gated),
        _gated(expected) if gated else expected,
        Expected("total", dtype, total.double().view(*lead, k)),
    )


def _terms(draw: Draw, dtype: torch.dtype, m: int, k: int, exact: bool) -> tuple[Tensor, Tensor]:
    """Draw a residual and an addend. An `exact` sum has one power of two in each row, with random signs.

    Its norm is then the norm's weight with those signs, on any backend. Otherwise the last bit of a normed value could
    change an activation's code.
    """
    if not exact:
        return draw.activations(dtype, m, k), draw.normal(m, k).to(dtype)
    total, addend = draw.normal(m, k).sign() * 2 ** draw.integers(0, 3, m, 1), draw.integers(-9, 9, m, k)
    return (total - addend).to(dtype), addend.to(dtype)


def _weight(
    draw: Draw, scheme: str, dtype: torch.dtype, n: int, k: int, ordinary: bool
) -> tuple[QuantizedWeight | Tensor, Tensor]:
    """Return the operator's weight, and its exact values."""
    floats = draw.normal(n, k) * draw.scales(k**-0.5, n, 1)
    if scheme == "float":
        return draw.place("weight", floats.to(dtype)), floats.to(dtype).double()
    weight = FORMATS[scheme].quantize(floats, draw_group_size(draw), draw.sometimes("symmetric", 0.3))
    weight = with_exact_scales(weight, dtype)
    placed = weight.to(draw.device)
    return prepacked(placed) if ordinary or draw.sometimes("prepacked", 0.6) else placed, weight.dequantize(
        torch.float64
    )


def _gated(halves: Expected) -> Expected:
    """Carry the errors of the gate and of up through the product. The slope of SiLU is at most 1.1."""
    n, allowed = halves.exact.shape[-1] // 2, torch.as_tensor(halves.allowed)
    gate, up, gate_error, up_error = halves.exact[..., :n], halves.exact[..., n:], allowed[..., :n], allowed[..., n:]
    carried = 1.1 * gate_error * (up.abs() + up_error) + (gate * gate.sigmoid()).abs() * up_error
    return expected_silu_mul(gate, up, halves.dtype, carried)

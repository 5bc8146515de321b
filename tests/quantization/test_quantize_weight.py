import pytest
import torch
from torch.overrides import TorchFunctionMode

from infiniops import QuantizationConfig, W4Weight, quantize_weight
from infiniops.formats.schemes import FORMATS
from infiniops.nn import QuantizedLinear


def test_a_config_gives_the_group_size_and_the_symmetry():
    original = torch.randn(8, 96)
    weight = quantize_weight(original, QuantizationConfig("w4a8", group_size=32, symmetric=True))
    assert isinstance(weight, W4Weight)
    assert (weight.scheme, weight.group_size, weight.zeros.unique().tolist()) == ("w4a8", 32, [8])
    assert torch.equal(weight.dequantize(), W4Weight.quantize(original, 32, symmetric=True).dequantize())


class LargestFloat(TorchFunctionMode):
    """Finds the most elements of any new float32 tensor."""

    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("scheme", FORMATS)
@pytest.mark.parametrize("experts", [(), (2,)])
def test_chunks_bound_the_temporaries_and_change_nothing(monkeypatch, scheme, experts):
    original = torch.randn(*experts, 300, 250).bfloat16()
    whole = quantize_weight(original, scheme)
    monkeypatch.setattr("infiniops.backend.weight._CHUNK", 128 * 250)
    with LargestFloat() as largest:
        chunked = quantize_weight(original, scheme)
    assert 0 < largest.elements <= 128 * 256
    assert torch.equal(chunked.dequantize(), whole.dequantize())


@pytest.mark.parametrize("scheme", FORMATS)
def test_a_layer_rounds_in_the_same_way(scheme):
    linear = torch.nn.Linear(200, 130)
    layer = QuantizedLinear.from_float(linear, scheme)
    assert torch.equal(layer.dequantize(), quantize_weight(linear.weight, scheme).dequantize())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_refused(dtype, value):
    original = torch.randn(3, 70, 300, dtype=dtype)
    original[2, 41, 177] = value
    for view in (original, original.mT, original[2, :, 1::2]):
        with pytest.raises(ValueError, match="quantize_weight: float_weight must be finite"):
            quantize_weight(view, "fp8")


@pytest.mark.parametrize(
    ("weight", "config", "error", "says"),
    [
        (torch.ones(4), "fp8", ValueError, r"float_weight must be of shape \[N, K\] or \[E, N, K\], got \[4\]"),
        (torch.ones(1, 1, 4, 4), "fp8", ValueError, r"float_weight must be of shape"),
        (torch.ones(4, 4).char(), "w8a8", TypeError, "float_weight must be torch.float16 or"),
        (torch.nn.Linear(4, 4), "w8a8", TypeError, "float_weight must be a torch.Tensor, got Linear"),
        (torch.ones(4, 4), "w4a17", ValueError, "did you mean 'w4a16'"),
        (torch.ones(4, 4), None, TypeError, "config must be a QuantizationConfig"),
    ],
)
def test_bad_arguments_are_named(weight, config, error, says):
    with pytest.raises(error, match=says):
        quantize_weight(weight, config)

"""Triton's packed layout serves its kernels and never leaves a layer."""

import pickle

import pytest
import torch
from random_weights import WEIGHT_ONLY, random_weight
from support import ALL_TARGETS, assert_rows_close, on

import infiniops
from infiniops.nn import QuantizedLinear

pytestmark = on([each for each in ALL_TARGETS if each.id.startswith("nvidia")])


def odd_weight(scheme, device):
    """The integer formats have act-order and zero points."""
    return random_weight(scheme, 21, 77, device, 48, act_order=True)


def as_bytes(state):
    return {name: (each.dtype, each.shape, each.flatten().view(torch.uint8).tolist()) for name, each in state.items()}


@pytest.mark.parametrize("scheme", ["w4a16", *WEIGHT_ONLY])
def test_a_layer_is_stored_as_on_any_other_backend(device, scheme):
    plain = odd_weight(scheme, device)
    layer = QuantizedLinear.from_weight(plain)
    assert layer.layout == "triton_words"
    with infiniops.use_backend("reference"):
        other, unpickled = QuantizedLinear.from_weight(odd_weight(scheme, device)), pickle.loads(pickle.dumps(layer))
        expected = as_bytes(QuantizedLinear.from_weight(plain).state_dict())
    assert unpickled.layout == "plain"
    assert as_bytes(layer.state_dict()) == as_bytes(unpickled.state_dict()) == expected

    layer.load_state_dict(other.state_dict())
    assert layer.layout == "triton_words"
    x = torch.randn(2, 77, device=device).half()
    assert_rows_close(layer(x), x.double() @ other.quantized_weight.dequantize(torch.float64).T)

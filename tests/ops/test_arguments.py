"""What the front end accepts and refuses, before any backend runs."""

import pytest
import torch
from support import FP8

import infiniops
from infiniops import W4Weight


def arguments(name):
    codes, cache = torch.ones(6, 256, dtype=torch.int8), torch.zeros(4, 8, 2, 16)
    x, token = torch.ones(3, 256), torch.ones(2, 2, 16)
    caches = {"key_cache": cache, "value_cache": cache.clone()}
    return {
        "scaled_mm": {"a": codes[:3], "b": codes.T, "scale_a": torch.ones(3), "scale_b": torch.ones(6)},
        "linear_w8a8i8": {"input": x, "weight_packed": codes, "weight_scale": torch.ones(6)},
        "linear_fp8": {"input": x, "weight_packed": codes.to(FP8), "weight_scale": torch.ones(1, 2)},
        "grouped_scaled_mm": {
            "a": codes[:3],
            "b": codes.T.expand(2, -1, -1),
            "scale_a": torch.ones(3),
            "scale_b": torch.ones(2, 6),
            "m_sizes": torch.tensor([1, 2]),
        },
        "linear_w4": {"input": x, "weight": W4Weight.quantize(codes.float())},
        "quantize_int8": {"x": x},
        "quantize_fp8": {"x": x},
        "attention_decode": {"query": torch.ones(2, 4, 16), **caches, "seq_lens": torch.tensor([3, 8])},
        "attention_prefill": {
            "query": torch.ones(5, 4, 16),
            **caches,
            "seq_lens": torch.tensor([3, 8]),
            "query_starts": torch.tensor([0, 2, 5]),
        },
        "write_kv_cache": {"key": token, "value": token, **caches, "slots": torch.tensor([0, 9])},
    }[name]


def call(name, **changes):
    return getattr(infiniops, name)(**arguments(name) | changes)


@pytest.mark.parametrize(
    ("name", "argument", "value", "error", "says"),
    [
        ("scaled_mm", "a", torch.ones(3, 256), TypeError, "torch.int8 or torch.float8_e4m3fn, got torch.float32"),
        ("scaled_mm", "b", torch.ones(256, 6).to(FP8), TypeError, "torch.int8, got torch.float8_e4m3fn"),
        ("scaled_mm", "b", torch.ones(6, 256, dtype=torch.int8), ValueError, "[256, N], got [6, 256]"),
        ("scaled_mm", "scale_a", torch.ones(1, 3), ValueError, "[3] or [3, 1], got [1, 3]"),
        ("scaled_mm", "scale_a", 1.0, TypeError, "a torch.Tensor, got float"),
        ("scaled_mm", "scale_b", torch.ones(6, device="meta"), ValueError, "on cpu"),
        ("scaled_mm", "bias", torch.ones(3), ValueError, "[6], got [3]"),
        ("scaled_mm", "out_dtype", torch.int32, TypeError, "got torch.int32"),
        ("scaled_mm", "out", torch.ones(3, 6), TypeError, "torch.bfloat16, got torch.float32"),
        ("linear_w8a8i8", "input", torch.ones(3, 255), ValueError, "[..., 256], got [3, 255]"),
        ("linear_w8a8i8", "input_scale", torch.ones(2), ValueError, "one element"),
        ("linear_w8a8i8", "out", torch.ones(6).expand(3, 6), ValueError, "an expanded view"),
        ("scaled_mm", "scale_b", torch.ones(2, 1), ValueError, "[6] or [1, 6], got [2, 1]"),
        ("scaled_mm", "zero_point_a", torch.ones(3), TypeError, "got torch.float32"),
        ("grouped_scaled_mm", "scale_b", torch.ones(6), ValueError, "[2, 6], got [6]"),
        ("grouped_scaled_mm", "m_sizes", torch.tensor([2, 2]), ValueError, "at most 3, got [2, 2]"),
        ("grouped_scaled_mm", "m_sizes", torch.tensor([-1, 2]), ValueError, "from 0 up"),
        ("linear_fp8", "weight_scale", torch.ones(2, 1), ValueError, "[6] or [6, 1] or [1, 2], got [2, 1]"),
        ("quantize_fp8", "block", 64, ValueError, "None or 128, got 64"),
        ("linear_w4", "weight", torch.ones(6, 256), TypeError, "a W4Weight, got Tensor"),
        ("linear_w4", "input", torch.ones(3, 256).double(), TypeError, "got torch.float64"),
        ("linear_w4", "activation", "fp4", ValueError, "None or 'int8'"),
        ("quantize_int8", "x", torch.tensor(1.0), ValueError, "[..., K], got []"),
        ("quantize_fp8", "scale", torch.ones(256), ValueError, "[3, 1], got [256]"),
        ("attention_decode", "query", torch.ones(2, 3, 16), ValueError, "a multiple of key_cache's 2, got 3"),
        ("attention_decode", "query", torch.ones(2, 4, 577), ValueError, "from 1 to 576"),
        ("attention_decode", "value_cache", torch.ones(4, 8, 2, 513), ValueError, "from 1 to 512"),
        ("attention_prefill", "query", torch.ones(2, 1, 4, 16), ValueError, "[tokens, H, D], got [2, 1, 4, 16]"),
        ("attention_prefill", "query_starts", torch.tensor([0, 2]), ValueError, "[3], got [2]"),
        ("attention_prefill", "query_starts", torch.zeros(3), TypeError, "torch.int32 or torch.int64"),
        ("attention_prefill", "query_starts", torch.tensor([0, 1, 6]), ValueError, "from 0 to 5, got 6"),
        ("attention_prefill", "query_starts", torch.tensor([-1, 1, 5]), ValueError, "from 0 to 5, got -1"),
        ("attention_prefill", "query_starts", torch.tensor([0, 4, 3]), ValueError, "in order, got 4 before 3"),
        ("attention_prefill", "seq_lens", torch.tensor([3, 9]), ValueError, "from 0 to 8, got 9"),
        ("attention_prefill", "block_table", torch.tensor([[0], [4]]), ValueError, "from 0 to 3"),
        ("write_kv_cache", "value_cache", torch.ones(4, 8, 2, 8), ValueError, "[4, 8, 2, 16], got [4, 8, 2, 8]"),
        ("attention_decode", "value_cache", torch.ones(4, 4, 2, 16), ValueError, "[4, 8, 2, Dv]"),
        ("attention_decode", "seq_lens", torch.ones(2), TypeError, "torch.int32 or torch.int64"),
        ("attention_decode", "seq_lens", torch.tensor([3, 9]), ValueError, "from 0 to 8, got 9"),
        ("attention_decode", "seq_lens", torch.tensor([-1, 1]), ValueError, "from 0 to 8, got -1"),
        ("attention_decode", "block_table", torch.tensor([[0], [4]]), ValueError, "from 0 to 3"),
        ("attention_decode", "query", torch.ones(2, 4, 16).char(), TypeError, "float8_e4m3fn, got torch.int8"),
        ("attention_decode", "key_cache", torch.ones(4, 8, 2, 16).byte(), TypeError, "torch.int8, got torch.uint8"),
        ("attention_decode", "value_cache", torch.ones(4, 8, 2, 16).char(), TypeError, "float32, got torch.int8"),
        ("attention_decode", "scale", torch.ones(1), TypeError, "a float, got Tensor"),
        ("attention_decode", "k_scale", torch.ones(4), ValueError, "one element or of shape [2] or [4, 8, 2], got [4]"),
        ("attention_decode", "k_scale", torch.ones(4, 8, 2).int(), TypeError, "got torch.int32"),
        ("attention_decode", "v_scale", [1.0, 2.0], TypeError, "a float or a torch.Tensor, got list"),
        ("attention_decode", "v_scale", torch.ones(4, 8, 2, device="meta"), ValueError, "on cpu"),
        ("attention_decode", "window", 0, ValueError, "None or at least 1, got 0"),
        ("attention_decode", "window", 4.0, TypeError, "an int, got float"),
        ("attention_decode", "window", True, TypeError, "an int, got bool"),
        ("attention_decode", "softcap", 0.0, ValueError, "finite and above 0, got 0.0"),
        ("attention_decode", "softcap", torch.nan, ValueError, "finite and above 0, got nan"),
        ("attention_decode", "sinks", torch.ones(2), ValueError, "[4], got [2]"),
        ("attention_decode", "alibi_slopes", torch.ones(2, 4), ValueError, "[4], got [2, 4]"),
        ("attention_decode", "out", torch.ones(2, 1, 4, 16), ValueError, "[2, 4, 16], got [2, 1, 4, 16]"),
        ("write_kv_cache", "k_scale", torch.ones(4, 8), ValueError, "[2] or [4, 8, 2], got [4, 8]"),
        ("write_kv_cache", "v_scale", torch.ones(2).expand(4, 8, 2), ValueError, "an expanded view"),
        ("write_kv_cache", "slots", torch.tensor([0, 32]), ValueError, "below 32, got 32"),
        ("write_kv_cache", "key_cache", torch.ones(4, 8, 2, 16).half(), TypeError, "torch.float32"),
    ],
)
def test_error_names_the_operator_the_argument_and_what_fits(name, argument, value, error, says):
    with pytest.raises(error) as raised:
        call(name, **{argument: value})
    assert str(raised.value).startswith(f"{name}: {argument}")
    assert says in str(raised.value)


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("scaled_mm", {"scale_b": torch.ones(2, 1)}, r"scale_a must be of shape \[3, 2\]"),
        ("scaled_mm", {"scale_a": torch.ones(3, 2)}, "scale_a must be one element or"),
        ("scaled_mm", {"zero_point_a": torch.ones(1).int()}, "zero_point_a must be None for fp8"),
        ("quantize_int8", {"scale": torch.ones(1), "symmetric": False}, "scale must be None"),
        ("attention_decode", {"block_table": torch.tensor([[0], [-1]]), "window": 1}, "from 0 to 3 within"),
        ("write_kv_cache", {"slots": torch.tensor([0, 32]), "k_scale": torch.ones(4, 8, 2).double()}, "below 32"),
    ],
)
def test_arguments_that_do_not_go_together(name, changes, says):
    fp8 = {"a": torch.ones(3, 256).to(FP8), "b": torch.ones(256, 6).to(FP8)} if name == "scaled_mm" else {}
    with pytest.raises(ValueError, match=says):
        call(name, **fp8, **changes)


@pytest.mark.parametrize("name", infiniops.nn.functional.__all__)
def test_operators_are_exported_twice_and_registered(name):
    assert getattr(infiniops, name) is getattr(infiniops.nn.functional, name)
    assert hasattr(torch.ops.infiniops, name)


def test_out_is_returned_and_may_be_the_input(device):
    x, weight = torch.randn(40, 256, device=device), W4Weight.quantize(torch.randn(256, 256, device=device))
    expected = infiniops.linear_w4(x, weight)
    assert infiniops.linear_w4(x, weight, out=x) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("name", "argument"),
    [("linear_w4", "input"), ("linear_w8a8i8", "input"), ("scaled_mm", "scale_a"), ("attention_decode", "query")],
)
def test_an_input_may_require_grad_but_backward_raises(name, argument):
    result = call(name, **{argument: arguments(name)[argument].clone().requires_grad_()})
    assert torch.equal(result, call(name))
    with pytest.raises(RuntimeError, match=f"{name} is for inference only"):
        result.sum().backward()


def test_cache_accepts_keys_that_require_grad():
    cache = torch.zeros(4, 8, 2, 16)
    call("write_kv_cache", key=torch.ones(2, 2, 16, requires_grad=True), key_cache=cache)
    assert cache.sum() == 64
    assert not cache.requires_grad

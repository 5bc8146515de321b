"""Every Python name that the README and the docs of version 0.1.0 show still resolves, and takes the same arguments.

Users' programs depend on these, so a later release may add to the lists but must not change them.
"""

import inspect
from functools import reduce
from importlib import import_module

import pytest
import torch

import infiniops
from infiniops.backend import PLAIN
from infiniops.bench import make_problem

# Each name has the parameters that the docs show: the leading ones in order, then after `*` those passed by keyword.
OPERATORS = {
    "quantize_int8": "x scale * symmetric",
    "quantize_fp8": "x scale * block",
    "scaled_mm": "a b scale_a scale_b bias * zero_point_a fast_accum out",
    "grouped_scaled_mm": "a b scale_a scale_b m_sizes * fast_accum out",
    "linear_w8a8i8": "input weight_packed weight_scale bias * out",
    "linear_fp8": "input weight_packed weight_scale bias * fast_accum out",
    "linear_w4": "input weight bias * activation out",
    "attention_decode": "query key_cache value_cache seq_lens block_table"
    " * scale softcap alibi_slopes window sinks return_lse k_scale v_scale out",
    "write_kv_cache": "key value key_cache value_cache slots * k_scale v_scale",
    "add_rms_norm": "residual addend weight * eps",
    "silu_mul": "gate up * out",
    "rotate_and_cache": "query key value cos sin key_cache value_cache slots * q_norm k_norm eps k_scale v_scale",
}
LINEAR_METHODS = {
    f"{layer}.{method}": parameters
    for layer in ("LinearW8A8", "LinearFP8", "LinearW4")
    for method, parameters in {"from_float": "linear config", "shard": "dim rank world_size"}.items()
}
RELEASED = {
    "infiniops": OPERATORS
    | {
        **dict.fromkeys(("BackendError", "available_backends", "capture", "explain", "use_backend", "hf", "nn"), ""),
        "quantize_": "model config",
        "QuantizationConfig": "* scheme group_size symmetric kv_cache ignore overrides",
        "QuantizationConfig.load": "",
        "W4Weight.quantize": "weight * group_size symmetric",
        "W4Weight.from_codes": "codes scales zeros * group_size g_idx",
        "W4Weight.from_awq": "qweight qzeros scales",
        "W4Weight.from_gptq": "qweight qzeros scales g_idx * v2 group_size",
        **dict.fromkeys(("W4Weight.prepack", "W4Weight.dequantize", "W4Weight.to"), ""),
    },
    "infiniops.nn.functional": OPERATORS,
    "infiniops.nn": LINEAR_METHODS
    | {
        "LinearW8A8": "in_features out_features bias * static_input symmetric_input",
        "LinearW8A8.from_codes": "* input_scale input_zero_point symmetric_input",
        "LinearFP8": "in_features out_features bias * block_scales static_input input_limit",
        "LinearFP8.from_codes": "* input_scale input_limit",
        "LinearW4": "in_features out_features bias * group_size act_order activation",
        "LinearW4.from_weight": "weight * bias activation",
        "GroupedLinear.from_float": "weights config",
        "PagedKVCache": "pages page_size kv_heads head_dim * kv_cache",
        "PagedKVCache.write": "",
        "PagedKVCache.slots": "",
        "DecodeAttention": "cache * scale window softcap sinks alibi_slopes",
        "DecodeAttention.forward": "* return_lse",
        "join_projections_": "model",
    },
    "infiniops.hf": {
        "load": "* config mesh dtype",
        "generate": "model input_ids * max_new_tokens attention_mask temperature top_k top_p seed",
        "save": "model folder * tokenizer portable",
    },
    "infiniops.backend": {
        **dict.fromkeys(("PLAIN", "BASELINE", "GENERAL", "TUNED", "ACT_ORDER", "Call", "Device"), ""),
        "Backend": "module * declines",
        "Registry": "implementations * layouts options",
        "Implementation": "run * rank declines layouts",
        "Layout": "name * pack unpack",
    },
    "infiniops.bench": {"ColdCopies.calls": "", "make_problem": "", "time_calls": ""},
    "infiniops.conformance": {"check_case": "operator seed backend device"},
    "infiniops_backends.cpu.reference": {"quantize": ""},
}


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in RELEASED.items() for name in names])
def test_a_name_resolves_and_takes_its_arguments(module, name):
    found = reduce(getattr, name.split("."), import_module(module))
    leading, _, keywords = (part.split() for part in RELEASED[module][name].partition("*"))
    if leading or keywords:
        signature = inspect.signature(found)
        assert [each for each in signature.parameters if each != "self"][: len(leading)] == leading
        signature.bind_partial(**dict.fromkeys(leading + keywords))


def test_a_weight_has_its_attributes():
    g_idx = torch.arange(64) % 2
    weight = infiniops.W4Weight.from_codes(torch.ones(3, 64).int(), torch.ones(3, 2), group_size=32, g_idx=g_idx)
    assert (weight.shape, weight.layout) == ((3, 64), PLAIN)
    assert [each.shape for each in (weight.codes, weight.scales, weight.zeros)] == [(3, 8), (3, 2), (3, 2)]
    assert torch.equal(weight.order.long(), g_idx.argsort(stable=True))


def test_a_benchmark_problem_has_its_attributes():
    problem = make_problem("int8", "cpu", m=2, n=8, k=32)
    entry, exact = problem.entry(), problem.reference()
    assert (entry.function(*entry.operands) - exact).norm() < 0.006 * exact.norm()
    assert (problem.weight.clone().shape, problem.device.type) == ((8, 32), "cpu")

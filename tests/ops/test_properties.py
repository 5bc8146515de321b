"""Whatever the shapes, strides, dtypes and options, a backend gives what the reference gives for plain tensors."""

import inspect
from unittest.mock import patch

import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from operator_targets import check_if_served, operators_on
from strategies import Arguments, expanded, laid_out
from support import CPU_TARGETS, GPU_TARGETS
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import infiniops
from infiniops import QuantizedWeight, use_backend
from infiniops.conformance import FAR_SEEDS, OPERATORS, SEEDS
from infiniops.conformance.draw import Draw

TARGETS = [*CPU_TARGETS, *GPU_TARGETS]
WITH_STRATEGY = [name for name in OPERATORS if hasattr(Arguments, name)]
# These sum nothing but small integers and their halves, so they must agree to the bit.
EXACT = ("quantize_int8", "quantize_fp8", "scaled_mm", "grouped_scaled_mm", "write_kv_cache")
# These arguments are never expanded, because an element would be written twice or an index would be out of range.
DISTINCT = ("key_cache", "value_cache", "k_scale", "v_scale", "slots", "m_sizes")
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
# On a GPU nearly every example builds a kernel, which also rules out shrinking.
SETTINGS = {"cpu": settings(SEEDED, max_examples=20), "cuda": settings(SEEDED, max_examples=2, phases=[Phase.generate])}


def place(draw, value, device):
    if isinstance(value, QuantizedWeight):
        return value.to(device).prepack() if draw(st.booleans()) else value.to(device)
    return laid_out(draw, value, device) if isinstance(value, Tensor) else value


def describe(value):
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}, strides {value.stride()}, from {value.storage_offset()}"
    return value


def assert_agree(results, expected, exact):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        if wanted is None:
            assert result is None
            continue
        assert result.dtype == wanted.dtype
        result, wanted = result.cpu().double(), wanted.double()
        largest = wanted.nan_to_num(neginf=0).abs().max() if wanted.numel() else 0
        torch.testing.assert_close(result, wanted, rtol=0, atol=0 if exact else float(largest) / 64 + 1e-4)


def tensors(arguments):
    return [value for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"]


@operators_on(TARGETS, WITH_STRATEGY)
def test_any_call_agrees_with_the_reference_and_changes_only_what_it_should(operator, where):
    (backend, device), function = where, getattr(infiniops, operator)

    @SETTINGS[device]
    @given(st.data())
    def check(data):
        plain = getattr(Arguments(data.draw), operator)()
        for key, value in plain.items():
            if isinstance(value, Tensor) and (key not in DISTINCT or operator == "attention_decode"):
                plain[key] = expanded(data.draw, value)
        with use_backend(backend):
            placed = {key: place(data.draw, value, device) for key, value in plain.items()}
        plain = tree_map_only(Tensor, Tensor.contiguous, plain)
        with use_backend("reference"):
            expected = function(**plain)
        if "out" in inspect.signature(function).parameters and data.draw(st.booleans()):
            placed["out"] = laid_out(data.draw, torch.full_like(tree_leaves(expected)[0], torch.nan), device)
        note(f"{operator}: { ({key: describe(value) for key, value in placed.items()}) }")
        with use_backend(backend):
            results = function(**placed)
        assert_agree(results, expected, exact=operator in EXACT)
        assert_agree(tensors(placed), tensors(plain), exact=True)
        assert "out" not in placed or tree_leaves(results)[0] is placed["out"]

    check()


@operators_on(TARGETS, [name for name in OPERATORS if name not in WITH_STRATEGY])
def test_a_conformance_case_passes_in_any_layout(operator, where):
    """An operator needs no strategy. Without one, Hypothesis draws the layouts of its conformance cases' operands."""
    backend, device = where

    @SETTINGS[device]
    @given(st.data())
    def check(data):
        def place(self, name, tensor, chance=None):
            return laid_out(data.draw, tensor, self.device)

        seed = data.draw(st.sampled_from(SEEDS[: -len(FAR_SEEDS)]))
        with patch.object(Draw, "place", place):
            check_if_served(operator, seed, backend, device)

    check()

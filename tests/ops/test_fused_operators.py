"""The fused operators' known values, checks and tracing. Their numerics are conformance cases."""

import sys
from unittest.mock import patch

import pytest
import torch
from support import FP8, on, relative_error, target

import infiniops
from infiniops import add_rms_norm, rotate_and_cache, silu_mul, write_kv_cache
from infiniops.cli import main
from infiniops.runtime import dispatch
from infiniops_backends.cpu.registry import REGISTRY

SERVED = on([target("reference", "cpu"), target("cupy", "cuda"), target("nvidia", "cuda")])


def rotation(device="cpu", tokens=3):
    query, key, value = torch.randn(tokens, 8, 16, device=device).split([4, 2, 2], dim=1)
    cos, sin = torch.randn(2, tokens, 16, device=device)
    key_cache, value_cache = torch.zeros(2, 3, 4, 2, 16, device=device)
    slots = 2 * torch.arange(tokens, device=device) - 1
    names = ("query", "key", "value", "cos", "sin", "key_cache", "value_cache", "slots")
    return dict(zip(names, (query, key, value, cos, sin, key_cache, value_cache, slots), strict=True))


@SERVED
def test_the_norm_sees_the_rounded_total(device):
    residual, addend = torch.tensor([[[256.0, 0]], [[1, 256]]], device=device).bfloat16()
    normed, total = add_rms_norm(residual, addend, torch.tensor([255.0, -3], device=device), eps=0)
    assert total.tolist() == [[256, 256]]
    assert normed.tolist() == [[255, -3]]
    assert add_rms_norm(residual, None, residual[0])[1] is residual


@SERVED
def test_a_gate_far_from_zero_passes_all_or_nothing(device):
    gate = torch.tensor([-60000.0, -200, 0, 200], device=device).half()
    assert silu_mul(gate, torch.full_like(gate, 3)).tolist() == [0, 0, 0, 600]


@SERVED
def test_a_quarter_turn_swaps_the_halves(device):
    head, caches = torch.tensor([[[1.0, 2, 3, 4]]], device=device), torch.zeros(2, 1, 2, 1, 4, device=device)
    cos, slots = torch.zeros(1, 4, device=device), torch.tensor([1], device=device)
    assert rotate_and_cache(head, 2 * head, head, cos, cos + 1, *caches, slots).tolist() == [[[-3, -4, 1, 2]]]
    assert caches.flatten(1).tolist() == [[0, 0, 0, 0, -6, -8, 2, 4], [0, 0, 0, 0, 1, 2, 3, 4]]


@on([target("reference", "cuda"), target("cupy", "cuda")])
def test_slots_out_of_range_are_skipped_and_their_queries_rotated(device):
    given, room = rotation(device, tokens=5), torch.zeros(2, 9, 4, 2, 16, device=device)
    rotated = rotate_and_cache(**given)
    slots = torch.tensor([12, -7, 11, 2**32, 2**62], device=device)
    given |= {"key_cache": room[0, 3:6], "value_cache": room[1, 3:6], "slots": slots}
    assert torch.equal(rotate_and_cache(**given), rotated)
    assert room.flatten(3).any(3).nonzero().tolist() == [[0, 5, 3], [1, 5, 3]]


@SERVED
@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_a_normed_key_is_quantized_as_write_kv_cache_would(device, dtype):
    given = rotation(device) | {"slots": torch.arange(3, device=device), "k_norm": torch.randn(16, device=device)}
    rotate_and_cache(**given)
    results = []
    for write, operands in ((rotate_and_cache, given), (write_kv_cache, {"key": given["key_cache"][0, :3]})):
        caches, scales = torch.zeros(2, 3, 4, 2, 16, device=device).to(dtype), torch.ones(2, 3, 4, 2, device=device)
        stores = {"key_cache": caches[0], "value_cache": caches[1], "k_scale": scales[0], "v_scale": scales[1]}
        write(**operands | stores | {"value": given["value"], "slots": given["slots"]})
        results.append((caches.float(), scales))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@SERVED
def test_a_layer_of_them_compiles_once_for_any_batch(device):
    def layer(x, weight, cos, sin, caches, slots):
        normed, total = add_rms_norm(*add_rms_norm(x, None, weight), weight)
        heads = silu_mul(normed, total).view(-1, 8, 16).split([4, 2, 2], dim=1)
        return rotate_and_cache(*heads, cos, sin, caches[0], caches[1], slots, q_norm=weight[:16])

    backend = "aot_eager" if device == "cpu" else "inductor"  # Inductor takes half a minute to build for a CPU.
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    weight = torch.randn(128, device=device)
    for tokens, stance in ((5, "default"), (6, "fail_on_recompile")):
        given, caches = rotation(device, tokens), torch.zeros(2, 2, 3, 4, 2, 16, device=device)
        operands = torch.randn(tokens, 128, device=device), weight, given["cos"].clone(), given["sin"].clone()
        with torch.compiler.set_stance(stance):
            result = compiled(*operands, traced := caches[0].clone(), given["slots"])
        assert relative_error(result, layer(*operands, caches[1], given["slots"])) < 1e-6
        assert relative_error(traced, caches[1]) < 1e-6


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda x: add_rms_norm(x, x[:1], x[0]), ValueError, r"add_rms_norm: addend must be of shape \[2, 4\]"),
        (lambda x: add_rms_norm(x, x.half(), x[0]), TypeError, "add_rms_norm: addend must be torch.float32"),
        (lambda x: add_rms_norm(x, None, x), ValueError, r"add_rms_norm: weight must be of shape \[4\]"),
        (lambda x: add_rms_norm(x, None, x[0], eps=-1), ValueError, "add_rms_norm: eps must be finite and 0 or more"),
        (lambda x: silu_mul(x, x.T), ValueError, r"silu_mul: up must be of shape \[2, 4\]"),
        (lambda x: silu_mul(x, x, out=x.half()), TypeError, "silu_mul: out must be torch.float32"),
    ],
)
def test_a_wrong_argument_is_named(call, error, says):
    with pytest.raises(error, match=says):
        call(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("query", torch.ones(3, 4, 15)),
        ("key", torch.ones(2, 2, 16)),
        ("value", torch.ones(3, 1, 16)),
        ("cos", torch.ones(3, 8)),
        ("sin", torch.ones(3, 16).half()),
        ("key_cache", torch.ones(16).expand(3, 4, 2, 16)),
        ("slots", torch.tensor([0, 1, 12])),
        ("k_norm", torch.ones(2, 16)),
        ("v_scale", torch.ones(5)),
    ],
)
def test_a_wrong_argument_of_the_rotation_is_named_and_nothing_is_written(name, wrong):
    given = rotation() | {name: wrong}
    with pytest.raises((TypeError, ValueError), match=f"rotate_and_cache: {name} must be"):
        rotate_and_cache(**given)
    assert not given["value_cache"].any()


def test_inputs_may_require_grad_but_backward_raises():
    x, given = torch.ones(2, 4, requires_grad=True), rotation()
    rotated = rotate_and_cache(**given | {"query": given["query"].clone().requires_grad_()})
    for result in (*add_rms_norm(x, x, x[0]), add_rms_norm(x, None, x[0])[0], silu_mul(x, x), rotated):
        with pytest.raises(RuntimeError, match=r"inference only|does not require grad"):
            result.sum().backward()


def test_a_backend_without_them_says_so(capsys, monkeypatch):
    monkeypatch.delitem(REGISTRY.implementations, "silu_mul")
    dispatch.choose.cache_clear()
    with infiniops.use_backend("cpu"), pytest.raises(infiniops.BackendError, match="does not implement silu_mul"):
        silu_mul(torch.ones(2), torch.ones(2))
    command = ["infiniops", "check", "--backend", "cpu", "--operator", "silu_mul"]
    with patch.object(sys, "argv", command), pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == "cpu on cpu: silu_mul: not implemented\n"

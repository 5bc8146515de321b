"""The CUDA kernels of `moe`, against the reference: every scheme with every kind of tiling."""

from itertools import product

import pytest
import torch
from support import on, relative_error, target

import infiniops
from infiniops.backend.plan import without_plan_cache
from infiniops.formats.schemes import FORMATS, QUANTIZED_ACTIVATIONS

pytestmark = on([target("cupy", "cuda")])

EXPERTS, HIDDEN, INNER, TOP_K = 6, 400, 208, 3  # Both sizes end in a partial tile, group and pipeline stage.


def random_operands(device, scheme, tokens, dtype):
    """Expert 0 is idle, the others' loads are uneven, and some pairs are skipped."""

    def stack(n, k):
        return infiniops.quantize_weight(torch.randn(EXPERTS, n, k, device=device) / k**0.5, scheme).prepack()

    ids = torch.randint(1, EXPERTS + 1, (2, tokens, TOP_K), device=device).amin(dim=0)
    ids[:, 0].clamp_(max=EXPERTS - 1)
    return {
        "input": torch.randn(tokens, HIDDEN, device=device).to(dtype),
        "gate_up": stack(2 * INNER, HIDDEN),
        "down": stack(HIDDEN, INNER),
        "expert_ids": ids,
        "expert_weights": torch.rand(tokens, TOP_K, device=device) + 0.1,
        "gate_up_bias": torch.randn(EXPERTS, 2 * INNER, device=device) / 4,
        "down_bias": torch.randn(EXPERTS, HIDDEN, device=device) / 4,
    }


def assert_agrees_with_the_reference(given, scheme):
    result = infiniops.moe(**given, out=torch.full_like(given["input"], torch.nan))
    with infiniops.use_backend("reference"):
        expected = infiniops.moe(**given).double()
    assert relative_error(result, expected) < 0.01
    # A gated value at the edge between two codes may fall either way, which shows in a single token.
    limit = 0.03 if scheme in QUANTIZED_ACTIVATIONS else 0.01
    assert ((result - expected).norm(dim=1) < limit * expected.norm(dim=1)).all()
    return result


@pytest.mark.parametrize("scheme", FORMATS)
@pytest.mark.parametrize("tokens", [1, 7, 1000], ids=["unsorted", "multistage", "wgmma"])
def test_a_tokens_result_is_right_and_does_not_depend_on_its_row(device, scheme, tokens):
    given = random_operands(device, scheme, tokens, torch.bfloat16)
    result, order = assert_agrees_with_the_reference(given, scheme), torch.randperm(tokens, device=device)
    shuffled = {name: given[name][order] for name in ("input", "expert_ids", "expert_weights")}
    assert torch.equal(infiniops.moe(**given | shuffled), result[order])


@pytest.mark.parametrize("scheme", ["w4a16", "fp8_block"])
def test_every_width_of_a_wgmma_tile(device, scheme):
    given = random_operands(device, scheme, 256, torch.bfloat16)
    for rows in (1, 17, 48, 49, 65, 96, 97):
        given["expert_ids"][:, 0] = 1
        given["expert_ids"][:rows, 0] = 0
        assert_agrees_with_the_reference(given, scheme)


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        *product(["w4a16", "mxfp4"], [(32, 2, 128, 3), (32, 2, 256, 2), (96, 2, 384, 1)]),
        *product(["mxfp4"], [(32, 3, 384, 1), (80, 3, 384, 1)]),
    ],
    ids=str,
)
def test_every_arrangement_of_consumers(device, monkeypatch, scheme, shape):
    """Each block of the persistent grid gets several tiles."""
    from infiniops_backends.cupy.moe import moe, tilings

    monkeypatch.setattr(moe, "choose_tiling", lambda *_: tilings.WgmmaTiling(*shape))
    with without_plan_cache():
        assert_agrees_with_the_reference(random_operands(device, scheme, 5000, torch.bfloat16), scheme)


@pytest.mark.parametrize("top_k", [1, 2, 7, 8, 10])
def test_one_token_sums_any_number_of_pairs(device, top_k):
    """Up to eight are summed by a cluster. Some are skipped, and then all."""
    given = random_operands(device, "w4a16", 1, torch.bfloat16)
    given["expert_ids"] = torch.arange(top_k, device=device)[None] % (EXPERTS + 1)
    given["expert_weights"] = torch.rand(1, top_k, device=device) + 0.1
    assert_agrees_with_the_reference(given, "w4a16")
    given["expert_ids"].fill_(-1)
    assert not infiniops.moe(**given, out=torch.ones_like(given["input"])).any()


@pytest.mark.parametrize("scheme", ["w4a16", "mxfp4"])
def test_an_experts_output_may_exceed_float16_before_it_is_weighted(device, scheme):
    given = random_operands(device, scheme, 100, torch.float16)
    given["down_bias"] *= 2**19
    given["expert_weights"] /= 2**8
    assert_agrees_with_the_reference(given, scheme)
    assert_agrees_with_the_reference(given | {"down_bias": torch.zeros_like(given["down_bias"])}, scheme)

"""AWQ's and GPTQ's tensors, written here as their own packers write them."""

import pytest
import torch

from infiniops import W4Weight, linear_w4


def words(nibbles, order=range(8)):
    """Packs the last dimension: nibble i of a word holds the element `order[i]` of its eight."""
    return (nibbles.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(dim=-1).int()


def awq(codes, zeros, scales):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T.contiguous()}


def gptq(codes, zeros, scales, v2=False):
    qzeros = words(zeros.T) - (0 if v2 else 0x11111111)
    return {"qweight": words(codes).T.contiguous(), "qzeros": qzeros, "scales": scales.T.contiguous(), "v2": v2}


def layer(g_idx, n=24):
    """Codes, zeros and float16 scales, and the weight that they mean."""
    groups = (n, int(g_idx.max()) + 1)
    codes, zeros, scales = torch.randint(16, (n, len(g_idx))), torch.randint(16, groups), torch.rand(groups).half()
    zeros[:3, 0] = torch.tensor([0, 0, 15])
    return (codes, zeros, scales), (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


@pytest.mark.parametrize(("k", "group_size"), [(256, 128), (96, 32), (192, 96), (40, 40), (576, 128)])
def test_awq(k, group_size):
    parts, expected = layer(torch.arange(k) // group_size)
    assert torch.equal(W4Weight.from_awq(**awq(*parts)).dequantize(), expected)


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("columns", ["implied", "in order", "shuffled"])
@pytest.mark.parametrize(("k", "group_size"), [(256, 128), (192, 128), (136, 32), (384, 96), (72, 72)])
def test_gptq(k, group_size, columns, v2):
    g_idx = (torch.randperm(k) if columns == "shuffled" else torch.arange(k)) // group_size
    parts, expected = layer(g_idx)
    weight = W4Weight.from_gptq(**gptq(*parts, v2), g_idx=None if columns == "implied" else g_idx.int())
    assert torch.equal(weight.dequantize(), expected)
    assert (weight.stored.shape, weight.group_size) == ((24, k), -1 if k == group_size else group_size)
    assert (weight.order is not None) == (columns == "shuffled" and k > group_size)


@pytest.mark.parametrize("group_size", [96, 24])
def test_g_idx_settles_a_group_size_that_the_shapes_do_not(group_size):
    g_idx = torch.arange(192) // group_size
    parts, expected = layer(g_idx)
    assert torch.equal(W4Weight.from_gptq(**gptq(*parts), g_idx=g_idx).dequantize(), expected)


def test_zero_point_conventions(device):
    def filled(nibble, *shape):
        return words(torch.full(shape, nibble)).to(device)

    scales, x = torch.ones(1, 8, device=device).half(), torch.ones(1, 128, device=device).half()
    for weight in (
        W4Weight.from_gptq(filled(9, 16, 64), filled(7, 1, 8), scales),
        W4Weight.from_gptq(filled(9, 16, 64), filled(8, 1, 8), scales, v2=True),
        W4Weight.from_awq(filled(1, 128, 8), filled(0, 1, 8), scales),
    ):
        assert weight.layout == "plain"
        assert linear_w4(x, weight.prepack()).tolist() == [[128] * 8]


@pytest.mark.parametrize(
    ("write", "changes", "error", "says"),
    [
        (awq, {"qweight": torch.ones(64, 3)}, TypeError, "from_awq: qweight must be torch.int32"),
        (awq, {"scales": torch.ones(24, 2)}, ValueError, r"from_awq: scales must be of shape \[groups, 24\]"),
        (awq, {"qzeros": torch.ones(1, 3).int()}, ValueError, r"from_awq: qzeros must be of shape \[2, 3\]"),
        (gptq, {"qweight": torch.ones(64, 3).int()}, ValueError, r"from_gptq: scales must be of shape \[groups, 3\]"),
        (gptq, {"qweight": torch.ones(1, 24).int()}, ValueError, "a row for each group of the 8 inputs.*got 2 rows"),
        (gptq, {"qzeros": None}, TypeError, "from_gptq: qzeros must be a torch.Tensor"),
        (gptq, {"g_idx": torch.arange(32) % 2}, ValueError, r"from_gptq: g_idx must be of shape \[64\], got \[32\]"),
        (gptq, {"g_idx": torch.arange(64) % 3}, ValueError, "from_gptq: g_idx must be from 0 to 1"),
        (gptq, {"v2": "gptq"}, TypeError, "v2 must be True or False"),
    ],
)
def test_bad_tensors_are_refused(write, changes, error, says):
    parts, _ = layer(torch.arange(64) // 32)
    with pytest.raises(error, match=says):
        getattr(W4Weight, f"from_{write.__name__}")(**write(*parts) | changes)

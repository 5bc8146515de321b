"""`rotate_and_attend` beside the two operators that define it, with real angles and norms, and at a model's sizes."""

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8, on, relative_error, target

import infiniops
from infiniops import attention_decode, rotate_and_attend, rotate_and_cache

FUSED = on([target("cupy", "cuda")])
ROTATION = ("query", "key", "value", "cos", "sin", "key_cache", "value_cache", "slots", "q_norm", "k_norm")


def step(lengths, device="cpu", heads=4, kv_heads=2, head_dim=16, stored=torch.bfloat16):
    """The last slots hold NaN, and the new key is like its first query, so that a stale or a missed one shows."""
    batch, seq_lens, width = len(lengths), torch.tensor(lengths, device=device), -(-max(lengths) // 16)
    joined = torch.randn(batch, heads + 2 * kv_heads, head_dim, device=device).bfloat16()
    query, key, value = joined.split([heads, kv_heads, kv_heads], dim=1)
    key.copy_(query[:, :: heads // kv_heads])
    angles = 3 * torch.randn(batch, head_dim // 2, device=device).repeat(1, 2)
    table, last = torch.randperm(batch * width, device=device).view(batch, width), seq_lens - 1
    slots = table[range(batch), last // 16] * 16 + last % 16
    caches = torch.randn(2, batch * width, 16, kv_heads, head_dim, device=device)
    caches.flatten(1, 2)[:, slots] = torch.nan
    norms = 1 + torch.rand(2, head_dim, device=device).bfloat16() / 4
    operands = query, key, value, angles.cos(), angles.sin(), *caches.to(stored), slots, *norms
    given = dict(zip(ROTATION, operands, strict=True)) | {"seq_lens": seq_lens, "block_table": table}
    if stored == FP8:
        given |= {name: torch.ones(caches.shape[1:4], device=device) for name in ("k_scale", "v_scale")}
    return given


def in_two_operators(given, **options):
    given = {name: each.clone() for name, each in given.items()}
    scales = {name: given.get(name) for name in ("k_scale", "v_scale")}
    query = rotate_and_cache(**{name: given[name] for name in ROTATION}, **scales)
    batch = (given[name] for name in ("key_cache", "value_cache", "seq_lens", "block_table"))
    return attention_decode(query, *batch, **scales, **options), given


@FUSED
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"), [(32, 8, 128, None), (32, 4, 128, None), (64, 8, 64, 128)]
)
@pytest.mark.parametrize("lengths", [[20000], [1, 16, 17, 3000], [257] * 16, [9000, *range(1, 900, 29)]], ids=len)
def test_one_kernel_gives_what_the_two_operators_do(device, lengths, heads, kv_heads, head_dim, window, stored):
    given = step(lengths, device, heads, kv_heads, head_dim, stored)
    assert "rotate_and_attend" in str(infiniops.explain(rotate_and_attend, **given))
    expected, after = in_two_operators(given, window=window)
    for _ in range(5):  # Nothing may depend on which block comes first.
        fresh = {name: each.clone() for name, each in given.items()}
        assert relative_error(rotate_and_attend(**fresh, window=window), expected.cpu()) < 0.002
        assert all(relative_error(fresh[name].float(), each.float().cpu()) < 0.001 for name, each in after.items())


@FUSED
def test_a_large_batch_runs_as_the_two_operators(device):
    given = step([40] * 200, device, 32, 8, 128)
    expected, _ = in_two_operators(given)
    assert torch.equal(rotate_and_attend(**given), expected)


@DEFAULT_DISPATCH
def test_it_compiles_into_one_graph(device):
    given = step([5, 33], device)
    expected, after = in_two_operators(given, scale=0.3)
    compiled = torch.compile(rotate_and_attend, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(**given, scale=0.3), expected.cpu()) < 0.004
    assert torch.equal(given["value_cache"], after["value_cache"])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("slots", lambda slots: slots.flip(0)),
        ("seq_lens", lambda lengths: lengths + 100),
        ("block_table", lambda table: table + 100),
    ],
)
def test_a_bad_index_is_named_and_nothing_is_written(name, change, backend):
    given = step([5, 33])
    operator = torch.compile(rotate_and_attend, fullgraph=True, backend=backend) if backend else rotate_and_attend
    with pytest.raises(ValueError, match=f"rotate_and_attend: {name} must be"):
        operator(**given | {name: change(given[name])})
    assert given["key_cache"].flatten(0, 1)[given["slots"]].isnan().all()


@pytest.mark.parametrize("name", ["seq_lens", "cos"])
def test_an_argument_of_another_batch_is_named(name):
    given = step([5, 33])
    with pytest.raises(ValueError, match=f"rotate_and_attend: {name} must be"):
        rotate_and_attend(**given | {name: given[name][:1]})


def test_padding_with_no_keys_must_have_a_negative_slot():
    """Padding that is filled with zeros would overwrite another sequence's key."""
    given = step([5, 33]) | {"seq_lens": torch.tensor([5, 0])}
    with pytest.raises(ValueError, match="slots must be negative, or those of the sequences' last keys"):
        rotate_and_attend(**given)
    given["slots"][1] = -1
    assert not rotate_and_attend(**given)[1].any()

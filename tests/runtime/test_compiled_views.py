"""`torch.compile` of writes to inputs that are views of one tensor, at another offset in each call."""

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8

import infiniops

LAYERS = 10  # This is more than the number of graphs that Dynamo would compile.


def assert_compiled_is_eager(function, pool, arguments, layers=range(LAYERS), **options):
    """`arguments(pool, layer)` takes the views."""
    torch.compiler.reset()
    compiled, expected = torch.compile(function, fullgraph=True, **options), pool.clone()
    for layer in layers:
        result = compiled(*arguments(pool, layer))
        torch.testing.assert_close(result, function(*arguments(expected, layer)), rtol=0, atol=0)
    assert torch.equal(pool.float(), expected.float())


@DEFAULT_DISPATCH
def test_each_layer_of_a_pool_gets_its_own_write(device):
    torch.compiler.reset()
    write = torch.compile(infiniops.write_kv_cache, fullgraph=True)
    pool, slots = torch.zeros(LAYERS, 3, 2, 4, 2, 8, device=device), torch.tensor([6], device=device)
    for layer in range(LAYERS):
        x = torch.full((1, 2, 8), layer + 1.0, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if layer else "default"):
            write(x, -x, pool[layer, :, 0], pool[layer, :, 1], slots)
    assert pool[:, 1, :, 2, 0, 0].tolist() == [[layer + 1, -layer - 1] for layer in range(LAYERS)]
    assert pool.count_nonzero() == 2 * 16 * LAYERS


@torch.inference_mode()
def test_attention_reads_what_the_rotation_wrote_and_an_earlier_layers_cache():
    x, turn = torch.randn(LAYERS, 2, 2, 8), torch.full((2, 8), 0.5)
    slots, lengths = torch.tensor([0, 4]), torch.tensor([1, 1])

    def step(x, own, earlier):
        query = infiniops.rotate_and_cache(x, x, -x, turn, turn, *own, slots)
        return [infiniops.attention_decode(query, *caches, lengths) for caches in (own, earlier)]

    def arguments(pool, layer):
        return x[layer], pool[layer].unbind(1), pool[layer - 1].unbind(1)

    assert_compiled_is_eager(step, torch.zeros(LAYERS, 2, 2, 4, 2, 8, dtype=FP8), arguments, backend="aot_eager")


def test_computed_scales_may_be_views_of_one_pool():
    x, caches = torch.randn(LAYERS, 1, 2, 8), [torch.zeros(3, 4, 2, 8, dtype=torch.int8) for _ in range(2)]

    def write(x, k_scale, v_scale):
        infiniops.write_kv_cache(x, 2 * x, *caches, torch.tensor([6]), k_scale=k_scale, v_scale=v_scale)

    pool = torch.ones(LAYERS, 3, 4, 2, 2)
    assert_compiled_is_eager(write, pool, lambda pool, layer: (x[layer], *pool[layer].unbind(-1)), backend="aot_eager")


@pytest.mark.parametrize("dynamic", [False, True])
def test_out_may_lie_between_its_inputs(dynamic):
    pool, options = torch.randn(LAYERS, 4, 3, 8), {"dynamic": dynamic, "backend": "aot_eager"}
    assert_compiled_is_eager(infiniops.silu_mul, pool, lambda pool, layer: pool[layer].unbind(1), **options)


def test_out_may_overlap_its_input():
    """The graph for the second layer must not come from the compiler's cache either."""

    def gate(x, out):
        infiniops.silu_mul(x, x, out)

    assert_compiled_is_eager(gate, torch.randn(2, 6, 8), lambda pool, layer: (pool[layer, :4], pool[layer, 2:]), (0, 1))

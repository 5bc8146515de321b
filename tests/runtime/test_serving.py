"""What a server does for days: replays, threads and streams, ragged batches, and memory that others have used."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from ops.test_attention import exact
from support import COMPILED_TARGETS, FP8, GPU_TARGETS, on, target

import infiniops
from infiniops.nn import GroupedLinear, LinearFP8, LinearW4, LinearW8A8
from infiniops.runtime import planner
from infiniops.runtime.dispatch import forced_backend

POISONS = {
    "ones": lambda size: torch.full((size,), 255, dtype=torch.uint8),
    "nan": lambda size: torch.full((size // 4 + 1,), torch.nan).view(torch.uint8)[:size],
    "random": lambda size: torch.randint(256, (size,), dtype=torch.uint8),
}


def main_calls(batch, device):
    """Return calls of the main operators, on their own data. The sizes are large enough for split-K and split-KV."""
    made = {"device": device, "dtype": torch.bfloat16}
    x, experts = torch.randn(batch, 4096, **made), GroupedLinear.from_float(torch.randn(3, 128, 4096, **made))
    sizes, lengths = torch.tensor([batch // 3, 0, batch - batch // 3], device=device), torch.randint(40, (batch,))
    lengths[-1] = 3000
    caches, table = torch.randn(2, 188, 16, 1, 64, **made), torch.arange(188, device=device).expand(batch, -1)
    return [
        *(partial(kind(4096, 256, **made), x) for kind in (LinearW4, LinearW8A8, LinearFP8)),
        partial(experts, x, sizes),
        partial(infiniops.attention_decode, torch.randn(batch, 4, 64, **made), *caches, lengths.to(device), table),
    ]


def drift_counter(device, batches=(1, 13, 4096)):
    """Return a function that repeats calls of mixed shapes, and counts on the device the elements that changed."""
    calls = [call for batch in batches for call in main_calls(batch, device)]
    first, count = torch.cat([call().flatten() for call in calls]), torch.zeros((), dtype=torch.int64, device=device)

    def repeat():
        results = [call().flatten() for call in calls]
        count.add_((torch.cat(results) != first).sum())
        torch._foreach_zero_(results)  # Otherwise the previous round's result would hide a lost write.
        return count

    return repeat


@on(GPU_TARGETS)
def test_ten_thousand_replays_keep_the_bits_and_the_memory(device):
    graph = infiniops.capture(drift_counter(device))
    graph()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for _ in range(10_000):
        count = graph()
    assert torch.cuda.memory_allocated() <= allocated
    assert torch.cuda.memory_reserved() <= reserved
    assert count.item() == 0


@on(GPU_TARGETS)
@pytest.mark.parametrize("captured", [False, True])
def test_two_threads_and_streams_keep_the_bits_and_the_memory(device, captured):
    backend, jobs = forced_backend(), [drift_counter(device), drift_counter(device, (4096, 1, 13, 1))]
    jobs = [infiniops.capture(job) for job in jobs] if captured else jobs
    torch.cuda.synchronize()
    allocated = torch.cuda.memory_allocated()

    def serve(job):
        with infiniops.use_backend(backend), torch.cuda.stream(torch.cuda.Stream()):
            return [job() for _ in range(100)][-1].item()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(serve, jobs)) == [0, 0]
    assert torch.cuda.memory_allocated() <= allocated


@on(GPU_TARGETS)
def test_a_graph_keeps_its_workspace_through_a_larger_call(device):
    graph = infiniops.capture(drift_counter(device, (1,)))
    for call in main_calls(4096, device):
        call()
    others = [torch.full((2**power,), 7, dtype=torch.uint8, device=device) for power in range(8, 26) for _ in range(8)]
    assert graph().item() == 0
    assert all((other == 7).all() for other in others)


@contextmanager
def poisoned_memory(poison):
    """Fill every new workspace and result with a poison. The workspace includes split-KV's arrival counters."""
    spoiled = []

    def spoiling(allocate):
        def spoil(*args, **options):
            spoiled.append(tensor := allocate(*args, **options))
            if tensor.numel():
                tensor.view(-1).view(torch.uint8).copy_(POISONS[poison](tensor.nbytes))
            return tensor

        return spoil

    def allocate_raw(size, stream):
        """Allocate a cached plan's workspace, which `spoiled` keeps alive."""
        return torch.empty(size, dtype=torch.uint8, device="cuda").data_ptr()

    with (
        patch.object(planner, "allocate_bytes", allocate_raw),
        patch.object(torch.cuda, "caching_allocator_delete", lambda address: None),
        patch.object(planner, "empty_on_current_gpu", spoiling(planner.empty_on_current_gpu)),
        patch.object(torch, "empty", spoiling(torch.empty)),
        patch.object(torch.Tensor, "new_empty", spoiling(torch.Tensor.new_empty)),
    ):
        yield
    assert spoiled


@on(COMPILED_TARGETS)
def test_no_result_depends_on_what_new_memory_held(device):
    for call in (*main_calls(1, device), *main_calls(13, device)):
        expected = call()
        for poison in POISONS:
            with poisoned_memory(poison):
                assert torch.equal(call(), expected)


@on([target("cpu", "cpu"), *GPU_TARGETS])  # The reference would gather every sequence's whole table.
@pytest.mark.parametrize(
    "lengths",
    [[0] * 700 + [2**17] + [0] * 400, [2**17], [9000, 0, 1, 700, 2**15, 33, 0, 5000, 4999]],
    ids=["one among 1100 empty", "alone", "ragged"],
)
def test_sequences_of_one_kv_head_are_split_and_combined_in_a_poisoned_workspace(device, lengths):
    keys, values = torch.randn(2, 2**13, 16, 1, 64, device=device).bfloat16()
    query, table = torch.randn(len(lengths), 4, 64, device=device).bfloat16(), torch.arange(2**13, device=device)
    operands = (query, keys, values, torch.tensor(lengths, device=device), table.expand(len(lengths), -1))
    first, expected = infiniops.attention_decode(*operands), torch.zeros_like(query, dtype=torch.float64)
    for b, length in enumerate(lengths):
        if length:
            expected[b] = exact(query[b], keys.flatten(0, 1)[:length], values.flatten(0, 1)[:length])
    assert ((first - expected).norm(dim=(1, 2)) <= 0.006 * expected.norm(dim=(1, 2))).all()
    for poison in POISONS:
        with poisoned_memory(poison):
            assert torch.equal(infiniops.attention_decode(*operands), first)


@on(GPU_TARGETS)
@pytest.mark.parametrize(
    ("lengths", "window"), [([40_000, 0, 21], None), ([2**31 + 37, 2**32 + 5, 2**33], 40_000)], ids=["short", "long"]
)
def test_a_block_table_with_room_for_more_than_2_to_the_31_keys(device, lengths, window):
    """Each sequence has one page, over and over."""
    keys, values = torch.randn(2, 3, 16, 1, 64, device=device).to(FP8)
    query, table = torch.randn(3, 4, 64, device=device).half(), torch.arange(3, device=device)[:, None]
    result = infiniops.attention_decode(
        query, keys, values, torch.tensor(lengths, device=device), table.expand(3, 2**29), window=window
    )
    for b, length in enumerate(lengths):
        slots = torch.arange(length - (window or length), length, device=device) % 16
        expected = exact(query[b], keys[b].float()[slots], values[b].float()[slots])
        assert (result[b] - expected).norm() <= 0.006 * expected.norm()

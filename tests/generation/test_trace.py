import sys
from functools import partial
from itertools import count

import pytest
import torch

from infiniops import add_rms_norm, silu_mul
from infiniops.generation.trace import Trace
from infiniops.nn import LinearW8A8


def test_a_trace_follows_its_inputs_through_views_copies_and_writes():
    layer, x, total = LinearW8A8(8, 6), torch.randn(2, 8), torch.zeros(2, 3)

    def step():
        y = layer(x).T.reshape(2, 3, 2)[..., 0].to(torch.float32, copy=True)  # reshape copies here, but need not.
        largest, where = y.max(dim=1)
        total.add_(y)
        return torch.zeros(2).add_(largest) + y[torch.arange(2), where]

    with torch.inference_mode():
        trace = Trace(step)
        assert trace.repeatable
        for _ in range(3):
            x.normal_()
            total.zero_()
            replayed, added = trace(), total.clone()
            assert torch.equal(replayed, step())
            assert torch.equal(2 * added, total)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0)[0],
        lambda x: torch.tensor([0.0, 0, 0]).add_(x),
        lambda x: (x + 1).unsqueeze_(0),
        lambda x: torch.dropout(x, 0.5, True),
    ],
)
def test_a_step_that_a_recording_cannot_follow_is_not_repeatable(step):
    with torch.inference_mode():
        assert not Trace(partial(step, torch.ones(3))).repeatable


def test_an_interrupt_at_any_line_of_a_recording_leaves_no_mode_behind():
    x = torch.ones(2, 3)
    Trace(x.T.contiguous)
    for stop in count():
        lines = count()

        def interrupt(frame, event, argument, stop=stop, lines=lines):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename.endswith(("trace.py", "overrides.py")) else None

        sys.settrace(interrupt)
        try:
            with torch.inference_mode():
                Trace(lambda: x.T.contiguous())
            break
        except KeyboardInterrupt:
            assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
        finally:
            sys.settrace(None)
    assert stop > 20


def test_kernels_that_follow_each_other_replay_as_one_call():
    layer, x, weight = LinearW8A8(64, 256), torch.randn(3, 64), torch.randn(64)

    def step():
        return silu_mul(*layer(add_rms_norm(x, x, weight)[0]).chunk(2, dim=1))

    with torch.inference_mode():
        trace = Trace(step)
        assert len(trace._steps) == 1
        x.normal_()
        assert torch.equal(trace(), step())

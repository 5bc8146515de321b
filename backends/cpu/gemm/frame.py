"""The one GEMM kernel, for every format, layout, batch and instruction set.

A vector's lanes run across outputs, and a token's operands are broadcast to them, so no sum crosses lanes. A task goes
over tiles of outputs. For each it adds up chunks of inputs, then applies the outputs' scales and the bias.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.utils.arithmetic import ceil_div

from ..jit import amx
from ..jit.instructions import multiply_add, prefetch
from ..jit.kernel import Kernel, Task, target_of
from ..jit.vectors import F32, I8, I32, Value, Variable, clamp, constant, loop, minimum, stack_array, target, when
from ..jit.views import View
from .formats import BlockE4M3, Group
from .panel_layout import STEP
from .readers import BlockReader, PanelReader, Reader, RowReader
from .sums import METHODS, Grid
from .tiling import Tiling, choose_tiling
from .tokens import Routes, Tokens, pack_tokens
from .weights import Weight

_NO_ROUTES = Routes()


def multiply(
    plan: Plan, call: Call, x: Tokens, weight: Weight, bias: Tensor | None, out: Tensor, routes: Routes = _NO_ROUTES
) -> None:
    """Plan `out = x @ weight.T + bias`."""
    (m, n), target = out.shape, target_of(call)
    rows = m if routes.counts is None else ceil_div(m, len(routes.counts))
    tiling = choose_tiling(weight, rows, x.are_int8, target)
    packed = pack_tokens(plan, call, x, weight, tiling, routes, m)
    block = tiling.block_for(packed.shape[0])
    tensors = packed, weight.codes, weight.scales, weight.zeros, weight.output_scales, bias, routes.counts, out
    _multiply(
        *(plan, call, *tensors, weight.k, weight.group_width, block),
        units=ceil_div(n, tiling.vectors * target.lanes) * ceil_div(rows, block),
        work=ceil_div(m, tiling.tokens) * n * weight.k,
        tiling=tiling,
        reader=PanelReader if weight.in_panels else BlockReader if weight.format is BlockE4M3 else RowReader,
    )


@Kernel
def _multiply(
    task: Task,
    packed: View,
    codes: View,
    scales: View,
    zero_points: View,
    output_scales: View,
    bias: View,
    counts: View,
    out: View,
    k: Value,
    group_width: Value,
    block: Value,
    *,
    tiling: Tiling,
    reader: type[Reader],
) -> None:
    n, width, code_bits = out.shape[-1], tiling.vectors * target().lanes, tiling.format.code_bits
    totals = stack_array(F32, tiling.block * width)
    with amx.configured() if tiling.method == "matrix" else nullcontext():
        for expert, first_token, tokens, first, following in _tiles(task, counts, out, width, block):
            weight = reader(codes, tiling, expert, first, n, k)
            sums = METHODS[tiling.method](tiling, weight, totals, tokens, weight.start(following))
            for start, group in _chunks(k, tiling.chunk, group_width):
                if tiling.method != "direct":  # The results are written in short pieces, each of which would wait.
                    for token in loop(tokens * start // k, tokens * minimum(start + tiling.chunk, k) // k):
                        for column in range(0, width, 16):
                            prefetch(out.pointer(I8, first_token + token, first + column))
                groups = [
                    Group(*(partial(weight.of_group, each, group, index) for each in (scales, zero_points)))
                    for index in range(tiling.vectors)
                ]
                grids = [Grid(tiling.format.zero(each), tiling.format.scale(each)) for each in groups]
                inputs = (minimum(k - start, tiling.chunk) + STEP - 1) & -STEP
                operands = packed.pointer(I32, start // tiling.chunk, first_token, 0)
                sums.add_chunk(start * code_bits // 32, inputs * code_bits // 32, grids, operands)
            columns = minimum(n - first, width)
            factors = _by_output(output_scales, 1, width, columns, expert, first)
            addends = _by_output(bias, 0, width, columns, expert, first)
            for token in loop(0, tokens):
                row = totals + token * width
                row[0] = multiply_add(row.load(0, width), factors, addends)
                out.write(row, columns, first_token + token, first)


def _tiles(task: Task, counts: View, out: View, width: int, block: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over a task's share of each expert's work.

    Yields the expert, the first token, the number of tokens, the first output, and the first output of the next turn.
    """
    (m, n), start = out.shape[-2:], Variable(0)
    across = (n + width - 1) // width
    for expert in loop(0, counts.shape[-1]):
        rows = clamp(counts.integer(expert, absent=m), 0, m - start.value)
        begin, end = task.bounds((rows + block - 1) // block * across)
        for unit in loop(begin, end):
            done, following = unit // across * block, minimum(unit + 1, end - 1)
            tokens = minimum(rows - done, block)
            yield expert, start.value + done, tokens, unit % across * width, following % across * width
        start.value += rows


def _chunks(k: Value, chunk: int, group_width: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over each chunk's first input and its group, which is counted because a division is slow."""
    group = Variable(0)
    for start in loop(0, k, chunk):
        with when(start >= (group.value + 1) * group_width):
            group.value += 1
        yield start, group.value


def _by_output(tensor: View, absent: float, width: int, columns: Value, expert: Value, first: Value) -> Value:
    values = stack_array(F32, width)
    values[0] = constant(absent, F32, width)
    with when(tensor.given):
        tensor.read(values, columns, expert, first)
    return values.load(0, width)

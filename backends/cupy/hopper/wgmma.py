"""The text of a wgmma instruction, which names each register of its sums and so cannot be a C++ template."""

from ..compiler import Macro


def wgmma(integer: bool, columns: int) -> Macro:
    """`WGMMA(sums, a, b, keep_sums)` of wgmma.cuh."""
    types, constraint, signs = ("s32.s8.s8", "+r", "") if integer else ("f32.e4m3.e4m3", "+f", ", 1, 1")
    count = columns // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count))
    return Macro(
        f'(sums, a, b, keep_sums) asm volatile("{{ .reg .pred p; setp.ne.u32 p, %{count + 2}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{columns}k32.{types} {{{registers}}}, %{count}, %{count + 1}, p{signs}; "
        f'}}" : {sums} : "l"(a), "l"(b), "r"(keep_sums))'
    )

"""Generates the PTX of a wgmma instruction, which names each accumulator register and so cannot be a C++ template."""

import torch

from ...jit.compiler import Macro

# Each dtype has the instruction's K and types, and the immediates that give the operands' signs.
_FORMATS = {
    torch.int8: ("k32.s32.s8.s8", ""),
    torch.float8_e4m3fn: ("k32.f32.e4m3.e4m3", ", 1, 1"),
    torch.float16: ("k16.f32.f16.f16", ", 1, 1"),
    torch.bfloat16: ("k16.f32.bf16.bf16", ", 1, 1"),
}


def wgmma(dtype: torch.dtype, columns: int, a_in_registers: bool = False, transposes_b: bool = False) -> Macro:
    """Return the macro `WGMMA(acc, a, b, accumulate)` for ptx/wgmma.cuh. Only 16-bit types can be transposed."""
    return Macro(f"(acc, a, b, accumulate) {_instruction(dtype, columns, a_in_registers, transposes_b)}")


def wgmma_of_any_width(dtype: torch.dtype, most_columns: int, a_in_registers: bool) -> Macro:
    """Return that macro for each multiple of 16 columns. The size of the array `acc` selects one."""
    cases = (
        f"if constexpr (sizeof(acc) == {2 * columns}) {_instruction(dtype, columns, a_in_registers)}"
        for columns in range(16, most_columns + 1, 16)
    )
    return Macro(f"(acc, a, b, accumulate) {'; else '.join(cases)}")


def _instruction(dtype: torch.dtype, columns: int, a_in_registers: bool, transposes_b: bool = False) -> str:
    (types, tail), count = _FORMATS[dtype], columns // 2
    if dtype.itemsize == 2:  # Each operand in shared memory has an immediate that transposes it.
        tail += ", 0" * (not a_in_registers) + f", {transposes_b:d}"
    acc = [f'"+{"r" if dtype == torch.int8 else "f"}"(acc[{i}])' for i in range(count)]
    a = [f'"r"(a.at[{i}].bits)' for i in range(4)] if a_in_registers else ['"l"(a)']
    names = [f"%{i}" for i in range(count + 2 + len(a))]
    b_name, flag_name, *a_names = names[count:]
    a_text = _braced(a_names) if a_in_registers else a_names[0]
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}{types} {_braced(names[:count])}, {a_text}, {b_name}, p{tail};"
    return (
        f'asm volatile("{{ .reg .pred p; setp.ne.u32 p, {flag_name}, 0; {text} }}" '
        f': {", ".join(acc)} : "l"(b), "r"(accumulate), {", ".join(a)})'
    )


def _braced(names: list[str]) -> str:
    return f"{{{', '.join(names)}}}"

"""Arithmetic on pairs of 16-bit numbers, which takes one instruction for each pair.

With `PTX`, for NVIDIA's GPUs, that instruction is spelled out. LLVM would find the pairs itself, but may swap their
halves before and after, and it takes two instructions for a mask and an or.
"""

import triton
import triton.language as tl


@triton.jit
def halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Split words [...] into numbers [..., 2]."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def mask_or(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        operands = [words, tl.full(words.shape, MASK, tl.uint32), others]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        result = words & MASK | others
    return result


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """sm_80 has only a fused multiply-add for bfloat16, so there the other factor is -1."""
    if PTX and a.dtype == tl.bfloat16:
        result = _on_pairs("{.reg .b32 c; mov.b32 c, 0xbf80bf80; fma.rn.bf16x2 $0, $2, c, $1;}", a, b)
    elif PTX and a.dtype == tl.float16:
        result = _on_pairs("sub.rn.f16x2 $0, $1, $2;", a, b)
    else:
        result = a - b
    return result


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX and a.dtype == tl.bfloat16:
        result = _on_pairs("{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c;}", a, b)
    elif PTX and a.dtype == tl.float16:
        result = _on_pairs("mul.rn.f16x2 $0, $1, $2;", a, b)
    else:
        result = a * b
    return result


@triton.jit
def _on_pairs(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r", [a, b], a.dtype, True, 2)

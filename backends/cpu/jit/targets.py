"""The instruction sets that kernels are compiled for. `Device.instruction_set` names one."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class Target:
    lanes: int
    """The number of 32-bit lanes in a vector."""
    registers: int
    family: Literal["x86", "arm"] | None = None
    """Whose intrinsics it may use. The portable target uses none, and so runs on any processor."""
    features: str = ""
    """LLVM's names for its extensions."""
    has_byte_dot: bool = False
    """Whether one instruction adds four products of bytes to each lane."""
    has_amx: bool = False


_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
TARGETS = {
    "amx": Target(16, 32, "x86", f"{_AVX512},+amx-tile,+amx-int8,+amx-bf16", True, True),
    "avx512_vnni": Target(16, 32, "x86", _AVX512, True),
    "avx_vnni": Target(8, 16, "x86", f"{_AVX2},+avxvnni", True),
    "avx2": Target(8, 16, "x86", _AVX2),
    "neon_dot": Target(4, 32, "arm", "+neon,+dotprod", True),
    "": Target(4, 16),
}

"""JIT compilation with NVRTC, and the disk cache of cubins. No GPU is needed."""

import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import nvrtc

from ...kernel_files import cache_folder, find, store


class Macro(str):
    """A setting that becomes a `#define`. It holds the text that follows the name."""


Setting = int | str | torch.dtype
"""An integer becomes a constant of the kernel; a dtype or a type's name becomes a type."""

_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.float32: "float",
    torch.float8_e4m3fn: "Fp8",
    torch.int8: "Int8",
    torch.int32: "int",
    torch.int64: "i64",
}


def build(name: str, settings: Mapping[str, Setting], architecture: int) -> Path:
    """Return the cubin of `kernels/<name>.cu` under these settings, from the cache if it is there."""
    lines = [
        '#include "common/types.cuh"',
        *(_declare(*setting) for setting in settings.items()),
        f'#include "{name}.cu"',
    ]
    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # The "a" allows Hopper's own instructions.
    source, options = "\n".join(lines), [f"-arch={target}", "-std=c++17", "-default-device"]
    digest = hashlib.sha256(repr((source, options, _included(source), version())).encode()).hexdigest()[:24]
    path = cache_folder() / f"{Path(name).name}-{digest}.cubin"
    return find(path) or store(path, _compile(name, source, options))


def version() -> tuple[int, int]:
    major, minor = checked(nvrtc.nvrtcVersion())
    return major, minor


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raise if a CUDA binding reported an error, or else return the values that follow its status."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0].name}")
    return result[1:]


def _declare(name: str, value: Setting) -> str:
    if isinstance(value, Macro):
        return f"#define {name}{value}"
    if isinstance(value, int):
        return f"constexpr int {name} = {value:d};"
    return f"using {name} = {_TYPES[value] if isinstance(value, torch.dtype) else value};"


def _included(source: str) -> dict[str, str]:
    """Return the files that a source includes, directly or not. Only these go into a cached kernel's key."""
    found: dict[str, str] = {}
    for name in re.findall(r'^#include "(.+)"', source, re.MULTILINE):
        found |= _file_and_included(name)
    return found


@cache
def _file_and_included(name: str) -> dict[str, str]:
    text = files("infiniops_backends.cupy").joinpath("kernels", name).read_text("utf-8")
    return {name: text} | _included(text)


def _compile(name: str, source: str, options: list[str]) -> bytes:
    sources = {file.encode(): text.encode() for file, text in _included(source).items()}
    (program,) = checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"main", len(sources), list(sources.values()), list(sources))
    )
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if failed:
            log = bytes(*checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not build {name}:\n{log[:-1].decode()}\n{source}")
        cubin = bytes(*checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)

"""Compiling a function with the LLVM that comes with Numba, so that the user's machine needs no compiler."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from ... import kernel_files
from .targets import Target
from .vectors import I64, Value, emitting

_NAME = "kernel"
_engines: list[Any] = []
"""These own the machine code, which stays loaded for as long as the process runs."""


def generate(body: Callable[..., None], parameters: int, target: Target) -> str:
    """The LLVM IR of a function whose `body` takes this many 64-bit integers."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * parameters), _NAME)
    function.attributes.add("nounwind")
    with emitting(function, target):
        body(*map(Value, function.args))
    return str(module)


def build(source: str, target: Target, triple: str) -> bytes:
    """Compile LLVM IR to an object file. The kernels choose their own vectors and unrolling."""
    machine, module = _machine(target, triple), llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def load(body: Callable[..., None], parameters: int, target: Target) -> int:
    """Return the address of a function's machine code. The disk cache knows it by its IR, so no entry is ever stale."""
    source, triple = generate(body, parameters, target), llvm.get_process_triple()
    key = kernel_files.checksum(f"{source}{target}{triple}{llvm.llvm_version_info}".encode())
    path = kernel_files.cache_folder() / f"cpu-{key}.o"
    with global_compiler_lock:  # Numba's other users share LLVM's context.
        found = kernel_files.find(path) or kernel_files.store(path, build(source, target, triple))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target, triple))
        engine.add_object_file(llvm.ObjectFileRef.from_data(found.read_bytes()))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address(_NAME))


def _machine(target: Target, triple: str) -> Any:
    _initialize()
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        features=target.features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
    )


@cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()

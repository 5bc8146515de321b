"""The CPU's kernels on each instruction set: those that this processor has are run, and Arm's is built."""

import ctypes
import mmap
from dataclasses import replace

import pytest
import torch
from llvmlite import binding as llvm
from support import FP8, relative_error

import infiniops
from infiniops.backend import Call, Elementwise, Plan
from infiniops.conformance import OPERATORS, check_case, make_case
from infiniops.device import describe_device
from infiniops.formats.schemes import FORMATS
from infiniops.formats.w8 import W8Weight
from infiniops.nn.linear_16bit import linear_16bit
from infiniops_backends.cpu.jit import compiler, kernel, threads, views
from infiniops_backends.cpu.jit.kernel import Kernel
from infiniops_backends.cpu.jit.targets import TARGETS
from infiniops_backends.cpu.jit.views import View

HOST = describe_device(torch.device("cpu"))
NARROWER = {"amx": ["avx512_vnni", "avx2"], "avx512_vnni": ["avx2"], "avx_vnni": ["avx2"]}.get(HOST.instruction_set, [])
if "avx512_vnni" in NARROWER and torch.cpu.get_capabilities()["avx_vnni"]:
    NARROWER.append("avx_vnni")
OTHER_SETS = [*NARROWER, ""] if HOST.instruction_set else []
BATCHES = (1, 3, 6, 150)
"""One for each of the GEMM's inner loops. The last has two blocks of tokens."""


def pretend(monkeypatch, instruction_set):
    device = replace(HOST, instruction_set=instruction_set)
    monkeypatch.setattr("infiniops.runtime.operator.describe_device", lambda _: device)
    return device


@pytest.fixture(params=[HOST.instruction_set, *OTHER_SETS], ids=lambda name: name or "portable")
def processor(request, monkeypatch):
    return pretend(monkeypatch, request.param)


@pytest.mark.integration
@pytest.mark.parametrize("instruction_set", OTHER_SETS, ids=lambda name: name or "portable")
def test_narrower_instruction_sets_conform(monkeypatch, instruction_set):
    pretend(monkeypatch, instruction_set)
    for operator in OPERATORS:
        for seed in range(10 if operator == "linear" else 3):
            check_case(operator, seed, "cpu", "cpu")


@pytest.mark.integration
def test_every_kernel_builds_for_arm(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    sources = []

    def build(body, parameters, target):
        sources.append(compiler.generate(body, parameters, target))
        assert compiler.build(sources[-1], target, "aarch64-unknown-linux-gnu")[18] == 183  # ELF's number for AArch64.
        return 0

    for module in (kernel, threads, views):
        monkeypatch.setattr(module, "load", build)
    monkeypatch.setattr(threads, "run", lambda *table: None)
    # A target of its own keeps these addresses, which are not real, out of the caches of the others.
    monkeypatch.setitem(TARGETS, "arm", replace(TARGETS["neon_dot"], features=f"{TARGETS['neon_dot'].features},+crc"))
    pretend(monkeypatch, "arm")
    for operator in OPERATORS:
        make_case(operator, 0, "cpu").run()
    for scheme in FORMATS:
        for rows in (1, 6):
            infiniops.linear(torch.ones(rows, 64), infiniops.quantize_weight(torch.ones(16, 64), scheme).prepack())
    for dtype in (torch.bfloat16, torch.float16):
        linear_16bit(torch.ones(1, 64), torch.ones(16, 64, dtype=dtype), None)
    assert any("neon.sdot" in each for each in sources)


@Kernel
def _copy(task, source: View, destination: View):
    source.read(row := task.buffer(), source.shape[-1], 0)
    destination.write(row, source.shape[-1], 0)


def converted(values, dtype, processor):
    call, result = Call("copy", processor, dtype, 1, Elementwise(len(values))), torch.empty(len(values), dtype=dtype)
    _copy(plan := Plan(), call, values, result, units=1, work=0, buffer=len(values))
    plan.run()
    return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, FP8])
def test_every_narrow_float_converts_and_every_tie_rounds_as_in_pytorch(processor, dtype):
    codes = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(converted(codes, torch.float32, processor), values := codes.float(), **exactly)
    ties = values[:-1] / 2 + values[1:] / 2
    values = torch.cat([values, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), 1.001 * values])
    expected = (values.clamp(-448, 448) if dtype == FP8 else values).to(dtype)
    torch.testing.assert_close(converted(values, dtype, processor).float(), expected.float(), **exactly)


@pytest.mark.parametrize("rows", [1, pytest.param(40, marks=pytest.mark.integration)])
def test_the_largest_codes_neither_saturate_nor_overflow(processor, rows):
    k, one = 2048, torch.ones(1)
    signs = torch.tensor([-128, 127], dtype=torch.int8).repeat(20)[:, None].expand(40, k).contiguous()
    result = infiniops.scaled_mm(signs[:rows], signs.T, one, one, out_dtype=torch.float32)
    assert torch.equal(result.double(), signs[:rows].double() @ signs.double().T)
    x = signs[:rows].float() * (2**16 + 2**8 + 1)  # Every byte of these is large.
    for kind, largest in ((infiniops.W4Weight, 15), (W8Weight, 255)):
        codes = largest * (signs > 0)
        weight = kind.from_codes(codes, torch.ones(40, 1), largest - codes[:, :1], group_size=-1).prepack()
        assert relative_error(infiniops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T) < 2e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, *(pytest.param(each, marks=pytest.mark.integration) for each in (3, 150))])
def test_a_16bit_weight_keeps_float32s_precision(processor, dtype, rows):
    for n, k in ((37, 203), (5, 1), (130, 576)):
        x, weight, bias = torch.randn(k, rows).T, torch.randn(n, k).to(dtype), torch.randn(n)
        assert relative_error(linear_16bit(x, weight, bias), x.double() @ weight.double().T + bias) < 1e-6
    every_value = torch.arange(2**16).to(torch.int16).view(dtype)[:, None]
    result = linear_16bit(torch.ones(rows, 1), every_value, None)
    torch.testing.assert_close(result, every_value.float().T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", BATCHES)
def test_tokens_with_a_mean_or_of_any_size_keep_float32s_precision(rows):
    weight = infiniops.quantize_weight(torch.randn(48, 400), "w4a16").prepack()
    for x in (torch.randn(rows, 400) + 100, 1e30 * torch.randn(rows, 400), 1e-25 * torch.randn(rows, 400)):
        assert relative_error(infiniops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T) < 2e-6


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("rows", BATCHES)
def test_no_load_leaves_a_tensor(scheme, rows):
    """Each tensor ends where an unreadable page begins."""

    def at_the_end_of_memory(tensor):
        size = mmap.PAGESIZE * (tensor.nbytes // mmap.PAGESIZE + 1)
        memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
        return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    x, plain = torch.randn(rows, 203), infiniops.quantize_weight(torch.randn(37, 203), scheme)
    for weight in (plain, plain.prepack()):
        guarded = at_the_end_of_memory(x), weight.map_tensors(at_the_end_of_memory)
        assert torch.equal(infiniops.linear(*guarded), infiniops.linear(x, plain))
    half = plain.dequantize(torch.bfloat16)
    assert torch.equal(linear_16bit(x, at_the_end_of_memory(half), None), linear_16bit(x, half, None))


@pytest.mark.parametrize("rows", BATCHES)
def test_the_number_of_threads_changes_no_bit(rows):
    x, weight = torch.randn(rows, 512), infiniops.quantize_weight(torch.randn(1000, 512), "w4a16").prepack()
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(infiniops.linear(x, weight))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(results[0], each) for each in results[1:])


def test_a_plan_made_for_overlapping_arguments_serves_separate_ones():
    pool, apart = torch.randn(9, 77), torch.randn(2, 3, 77)
    for gate, up in ((pool[2:5], pool[2:5]), apart, (pool[4:7], pool[3:6])):
        torch.testing.assert_close(infiniops.silu_mul(gate, up), torch.nn.functional.silu(gate) * up)

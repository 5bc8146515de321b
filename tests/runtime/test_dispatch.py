import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint

import pytest
import torch
from support import A100, CPU, FP8, H100, RTX_4090, T4

import infiniops
from infiniops import W4Weight
from infiniops.backend import Attention, CacheWrite, Call, Elementwise, Gemm
from infiniops.runtime import discovery, dispatch

VENDOR = """
from infiniops.backend import Attention, CacheWrite, Elementwise, Gemm, TUNED, Backend, Implementation, Registry

BACKEND = Backend(__name__)
REGISTRY = Registry({"quantize_fp8": Implementation(print, rank=lambda call: TUNED), "linear_w4": Implementation(
    run=lambda call, operands, out: out.fill_(42),
    rank=lambda call: TUNED,
    declines=lambda call: "serves at most 4 rows" if call.rows > 4 else None,
)})
"""


def chosen(operator, device, dtype=torch.bfloat16, rows=1, layout="plain"):
    return dispatch.choose(Call(operator, device, dtype, rows, Gemm(4096, 4096), layout), None).backend


def linear(rows=1):
    return torch.ones(rows, 32), W4Weight.quantize(torch.ones(2, 32))


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    """Two more entry points: a vendor's backend, and one that cannot be imported."""
    (tmp_path / "vendor_backend.py").write_text(VENDOR)
    monkeypatch.syspath_prepend(tmp_path)
    for name, target in (("vendor", "vendor_backend:BACKEND"), ("broken", "no_such_package:BACKEND")):
        monkeypatch.setitem(discovery.installed_backends(), name, EntryPoint(name, target, "infiniops.backends"))
    dispatch.choose.cache_clear()
    yield
    dispatch.choose.cache_clear()


@pytest.mark.parametrize("gpu", [H100, A100, RTX_4090], ids=str)
def test_choice_on_a_gpu(gpu):
    assert chosen("scaled_mm", gpu, torch.int8, rows=16) == "cupy"
    assert chosen("scaled_mm", gpu, torch.int8, rows=4096) == ("cupy" if gpu is H100 else "nvidia")
    assert chosen("linear_w4", gpu, rows=4096, layout="mma_fragments") == "cupy"
    assert chosen("scaled_mm", gpu, FP8) == "cupy"
    assert chosen("attention_decode", gpu) == "cupy"


@pytest.mark.parametrize(
    ("hardware", "forced", "layout"),
    [
        (H100, None, "mma_fragments"),
        (A100, None, "mma_fragments"),
        (CPU, None, "cpu_panels"),
        (T4, None, None),
        (H100, "nvidia", "triton_words"),
        (CPU, "reference", None),
    ],
)
def test_choice_of_layout(hardware, forced, layout):
    found = dispatch.choose_layout(Call("linear_w4", hardware, torch.bfloat16, 1, Gemm(4096, 4096)), forced, "w4a16")
    assert (found and found.name) == layout


def test_falling_to_the_reference_on_a_gpu_warns_once_with_the_reason():
    with pytest.warns(RuntimeWarning, match="needs sm_80 or later, not sm_75"):
        assert chosen("scaled_mm", T4, FP8) == "reference"
    with warnings.catch_warnings(action="error"):
        assert chosen("scaled_mm", T4, FP8, rows=2) == "reference"


@pytest.mark.parametrize(
    ("operator", "problem", "rows", "backends"),
    [
        ("quantize_int8", Elementwise(1), 2**30, ["cupy", "nvidia", "reference"]),
        ("quantize_int8", Elementwise(1), 2**31, ["cupy", "reference"]),
        ("add_rms_norm", Elementwise(1), 2**31, ["reference"]),
        ("write_kv_cache", CacheWrite(8, 1), 2**28, ["reference"]),
        ("rotate_and_cache", Attention(8, 1, 2), 2**28, ["reference"]),
    ],
)
def test_a_batch_that_could_outgrow_a_grid_goes_to_another_backend(operator, problem, rows, backends):
    accepted, _ = dispatch.survey(Call(operator, H100, torch.float16, rows, problem))
    assert [each.backend for each in accepted] == backends


def test_available_backends():
    assert {"cpu", "reference"} <= set(infiniops.available_backends("cpu")) - {"cupy"}
    assert ("cupy" in infiniops.available_backends()) == torch.cuda.is_available()


def test_forcing_nests_and_stays_in_its_thread():
    with infiniops.use_backend("reference"):
        with infiniops.use_backend("cpu"):
            assert dispatch.forced_backend() == "cpu"
        assert dispatch.forced_backend() == "reference"
        assert ThreadPoolExecutor().submit(dispatch.forced_backend).result() is None
    assert dispatch.forced_backend() is None


def test_a_forced_backend_that_cannot_serve_raises(monkeypatch):
    monkeypatch.setenv("INFINIOPS_BACKEND", "cupy")
    with pytest.raises(infiniops.BackendError, match=r"linear_w4.*'cupy'.*only on an NVIDIA GPU"):
        infiniops.linear_w4(*linear())
    assert "no backend would run" in infiniops.explain(infiniops.linear_w4, *linear())


def test_an_unknown_backend_names_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'cupy'"), infiniops.use_backend("cuppy"):
        pass


def test_a_plug_in_is_chosen_where_it_accepts(plug_ins):
    assert (infiniops.linear_w4(*linear(4)) == 42).all()
    torch.testing.assert_close(infiniops.linear_w4(*linear(5)), torch.full((5, 2), 32.0))
    assert "vendor" in infiniops.available_backends("cpu")
    assert "broken" not in infiniops.available_backends("cpu")


def test_explain_gives_each_backends_reason(plug_ins):
    first, *rest = infiniops.explain(infiniops.linear_w4, *linear(5)).splitlines()
    reasons = dict(line.strip().split(": ", 1) for line in rest)
    assert first.endswith("runs on cpu")
    assert reasons["reference"] == "accepts, but cpu is faster"
    assert reasons["vendor"] == "serves at most 4 rows"
    assert reasons["cupy"] == "runs only on an NVIDIA GPU"
    assert "no_such_package" in reasons["broken"]


def test_a_plug_in_never_gets_an_option_that_it_has_not_declared(plug_ins):
    assert "runs on vendor" in infiniops.explain(infiniops.quantize_fp8, torch.ones(4))
    assert "vendor: does not implement block scales" in infiniops.explain(
        infiniops.quantize_fp8, torch.ones(4), block=128
    )


def test_explain_runs_nothing():
    token, cache = torch.ones(1, 1, 4), torch.zeros(1, 2, 1, 4)
    assert "runs on cpu" in infiniops.explain(infiniops.write_kv_cache, token, token, cache, cache, torch.tensor([0]))
    assert not cache.any()


def test_importing_the_front_end_imports_no_backend():
    code = "import sys, torch; before = set(sys.modules); import infiniops; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in imported}
    assert "infiniops" in packages
    assert not packages & {"infiniops_backends", "triton", "cupy", "numba", "transformers"}


def test_cpu_kernels_keep_pytorchs_thread_count():
    code = (
        "import torch, infiniops; torch.set_num_threads(3); infiniops.quantize_int8(torch.ones(64, 1024));"
        "import numba; print(torch.get_num_threads(), numba.get_num_threads())"
    )
    environment = os.environ | {"NUMBA_NUM_THREADS": "4"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "3 3\n"

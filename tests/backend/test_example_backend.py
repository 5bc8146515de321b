"""The example backend, installed by pip into a folder of its own and found through its entry point.

Each test also runs on the example as version 0.1.0 released it, because vendors' packages started from that one.
"""

import csv
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import H100, relative_error
from typer.testing import CliRunner

import infiniops
from infiniops.backend import Call, Gemm
from infiniops.cli import app
from infiniops.device import Device
from infiniops.runtime import discovery, dispatch

ROOT = Path(__file__).parents[2]
EXAMPLES = {"current": ROOT / "examples/acme_backend", "v1": ROOT / "tests/fixtures/v1/acme_backend"}


@pytest.fixture(scope="module", params=EXAMPLES)
def installed(request, tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(EXAMPLES[request.param], source, dirs_exist_ok=True)
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder


@pytest.fixture(autouse=True)
def _on_the_path(installed, monkeypatch):
    def forget():
        for cached in (discovery.installed_backends, discovery.load_backend, dispatch.choose):
            cached.cache_clear()
        for name in ("acme_backend", "acme_backend.registry"):  # Both versions have these names.
            sys.modules.pop(name, None)

    monkeypatch.syspath_prepend(installed)
    forget()
    yield
    forget()


def printed_by(command):
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_is_chosen_with_its_layout(installed):
    x, plain = torch.randn(3, 100), infiniops.W4Weight.quantize(torch.randn(24, 100), group_size=32)
    packed = plain.prepack()
    assert packed.layout == "acme_k_major"
    assert Path(sys.modules["acme_backend.registry"].__file__).is_relative_to(installed)
    assert "  acme: chosen\n" in infiniops.explain(infiniops.linear_w4, x, packed)
    assert relative_error(infiniops.linear_w4(x, packed), x @ plain.dequantize().T) < 1e-6
    with infiniops.use_backend("reference"):
        assert relative_error(infiniops.linear_w4(x, packed), x @ plain.dequantize().T) < 1e-6


def test_a_layer_that_it_packed_saves_plainly():
    linear = torch.nn.Linear(128, 24)
    with infiniops.use_backend("reference"):
        expected = infiniops.nn.LinearW4.from_float(linear).state_dict()
    layer = infiniops.nn.LinearW4.from_float(linear)
    assert "  acme: chosen\n" in infiniops.explain(layer, torch.ones(128))
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_it_leaves_other_devices_alone():
    accepted, declined = dispatch.survey(Call("linear_w4", H100, torch.bfloat16, 1, Gemm(4096, 4096)))
    assert (accepted[0].backend, declined["acme"]) == ("cupy", "runs only on an XPU or a CPU")


def test_on_its_accelerator_each_other_operator_falls_back_with_one_warning(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr("infiniops.runtime.operator.describe_device", lambda device: Device("xpu", "Acme 1"))
    weight = infiniops.W4Weight.quantize(torch.ones(2, 32))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (1, 1, 8):
            assert "runs on acme" in infiniops.explain(infiniops.linear_w4, torch.ones(rows, 32), weight)
            torch.testing.assert_close(infiniops.linear_w4(torch.ones(rows, 32), weight), torch.full((rows, 2), 32.0))
            assert (infiniops.quantize_int8(torch.ones(rows, 32))[0] == 127).all()
    (warning,) = caught
    assert "quantize_int8 runs on the slow reference backend (acme: does not implement" in str(warning.message)


def test_info_lists_it():
    assert "  acme       yes: linear_w4; layout acme_k_major\n" in printed_by("info")


def test_it_passes_the_check():
    printed = printed_by("check --backend acme")
    assert "acme on cpu: linear_w4: 200 of 200 passed\n" in printed
    assert re.search(r"acme on cpu: linear: [1-9]\d+ of 200 passed, \d+ declined \(.*does not implement", printed)
    assert "acme on cpu: scaled_mm: not implemented\n" in printed


def test_bench_times_it(tmp_path):
    sizes = "--workloads w4,int8 --m 1 --n 64 --k 128 --rounds 1 --floor 1 10"
    printed = printed_by(f"bench --device cpu --contenders infiniops,acme {sizes} --csv {tmp_path}/rows.csv")
    assert "does not implement scaled_mm" in printed
    with (tmp_path / "rows.csv").open() as file:
        rows = {row["contender"]: row for row in csv.DictReader(file) if row["workload"] == "w4"}
    assert (rows["acme"]["status"], rows["infiniops"]["note"]) == ("ok", "on acme")

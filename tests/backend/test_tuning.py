"""Tuning tables, the rules that stand in for them, and `infiniops tune`."""

import re
import warnings
from dataclasses import replace
from itertools import product, starmap
from pathlib import Path

import pytest
import torch
import yaml
from cli.test_cli import run
from support import A100, FP8, H100, RTX_4090

from infiniops.backend import Call, Gemm, tuning
from infiniops.bench.tuner import Finding
from infiniops_backends.cupy.gemm import linear_8bit, mixed_input_tilings, scaled_mm
from infiniops_backends.cupy.gemm.hopper.tiling import Tiling, ranked_tilings
from infiniops_backends.nvidia.gemm.scaled_mm import TILES

TUNABLES = {each.kernel: each for each in (scaled_mm.TILINGS, linear_8bit.TILINGS, mixed_input_tilings.TILINGS, TILES)}
RELEASED_TABLE = Path(__file__).parents[1] / "fixtures/v1/tuning/h100.yaml"
CALL = Call("scaled_mm", H100, FP8, 256, Gemm(6144, 4096))
RULE, SECOND = ranked_tilings(CALL, "fp8")[:2]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("INFINIOPS_TUNING_DIR", str(tmp_path))
    return tmp_path / "h100.yaml"


def choose(call=CALL, form="fp8"):
    return tuning.Tunable("gemm", ranked_tilings).choose(call, form)


def test_an_entry_serves_its_own_gpu_form_and_shape(table):
    table.write_text(yaml.safe_dump({"gemm": {"fp8 256x6144x4096": SECOND._asdict()}}))
    assert choose() == SECOND
    assert choose(form="int8") == choose(CALL._replace(device=replace(H100, name="H200"))) == RULE
    assert choose(CALL._replace(problem=Gemm(6144, 8192))) == RULE


def test_a_table_as_an_editor_saves_it(table):
    text = f"# Mine.\r\nempty:\r\ngemm:\r\n  fp8 256x6144x4096: {SECOND._asdict()}\r\n"
    table.write_bytes(text.encode("utf-8-sig"))
    assert choose() == SECOND


@pytest.mark.parametrize("entry", [Tiling(128, 999, 2, 1)._asdict(), {"tile": 3}, 7])
def test_an_entry_that_the_kernel_cannot_use_warns_and_gives_way_to_the_rule(table, entry):
    table.write_text(yaml.safe_dump({"gemm": {"fp8 256x6144x4096": entry}}))
    with pytest.warns(UserWarning, match=r"h100.yaml: gemm cannot use .* for fp8 256x6144x4096"):
        assert choose() == RULE


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[1, 2]", "expected kernels"), ("a: 3", "expected kernels"), ("a: {}\na: {}", "twice"), ("a: {", "")],
)
def test_a_broken_table_is_named(table, text, cause):
    table.write_text(text)
    with pytest.raises(ValueError, match=rf"h100.yaml: .*{cause}"):
        choose()


def test_only_a_clear_gain_is_entered():
    table = {"gemm": {"old": {"stages": 2}, "other": {"stages": 5}}}
    Finding("gemm", "new", rule_us=10, best_us=9, best={"stages": 3}).enter(table)
    Finding("gemm", "old", rule_us=10, best_us=9.9, best={"stages": 4}).enter(table)
    assert table == {"gemm": {"other": {"stages": 5}, "new": {"stages": 3}}}


W4_FORMS = {str(form): form for form in starmap(mixed_input_tilings.Form, product((False, True), repeat=4))}
W4_FORMS["w8a16"] = mixed_input_tilings.Form(scheme="w8a16")


def assert_every_entry_is_used(gpu):
    """Returns how many entries the GPU's table has."""
    table = tuning.read_table(tuning.table_path(gpu))
    for kernel, entries in table.items():
        for key, fields in entries.items():
            form, *sizes = re.split("[ x](?=[0-9])", key)
            *groups, m, n, k = map(int, sizes)
            call = Call("", gpu, FP8, m, Gemm(n, k, *groups))
            with warnings.catch_warnings(action="error"):
                assert TUNABLES[kernel].choose(call, W4_FORMS.get(form, form))._asdict() == fields
    return sum(map(len, table.values()))


def test_every_shipped_entry_is_used():
    assert assert_every_entry_is_used(replace(H100, name="NVIDIA H100 80GB HBM3"))


def test_a_table_of_version_0_1_0_is_used_whole(table):
    """It calls the field `multicast` by its old name."""
    (table.parent / "released.yaml").write_bytes(RELEASED_TABLE.read_bytes())
    assert "sharers" in RELEASED_TABLE.read_text()
    assert assert_every_entry_is_used(replace(H100, name="Released")) == 16


@pytest.mark.parametrize("form", ["int8", "int8_zero_point", "fp8_exact", "fp8_block"])
@pytest.mark.parametrize("sizes", [(1, 16), (1024, 8192), (28672, 4096), (1536, 2048, 128), (64, 64, 0)])
def test_every_hopper_tiling_has_two_pipeline_stages(form, sizes):
    for power in range(15):
        tilings = ranked_tilings(CALL._replace(rows=2**power, problem=Gemm(*sizes)), form)
        assert min(tiling.stages(form, 4, H100) for tiling in tilings) >= 2


@pytest.mark.parametrize("gpu", [A100, RTX_4090], ids=str)
def test_hopper_tilings_are_for_hopper_alone(gpu):
    assert isinstance(scaled_mm.TILINGS.choose(CALL, "fp8"), Tiling)
    assert not isinstance(scaled_mm.TILINGS.choose(CALL._replace(device=gpu), "fp8"), Tiling)


@pytest.mark.parametrize(("layout", "dtype"), [("plain", torch.bfloat16), ("mma_fragments", torch.float32)])
def test_a_call_with_other_candidates_has_another_entry(layout, dtype):
    packed = Call("linear_w4", H100, torch.bfloat16, 64, Gemm(512, 512), "mma_fragments")
    keys = set()
    for call in (packed, packed._replace(layout=layout, dtype=dtype)):
        with tuning.trial(0) as found:
            mixed_input_tilings.choose_tilings(call, 64, gathering=False, scheme="w4a16")
        keys.add(found.key)
    assert len(keys) == 2


@pytest.mark.parametrize("gpu", [H100, A100], ids=str)
@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "fp8a16", "mxfp4", "nvfp4"])
def test_calls_that_share_an_entry_have_the_same_candidates(gpu, scheme):
    by_key, dtypes = {}, (torch.bfloat16, torch.float16, torch.float32)
    for rows, layout, dtype in product((1, 2, 16, 64, 4096), ("mma_fragments", "plain"), dtypes):
        call = Call("linear", gpu, dtype, rows, Gemm(4096, 4096), layout)
        with tuning.trial(0) as found:
            mixed_input_tilings.choose_tilings(call, rows, gathering=False, scheme=scheme)
        assert by_key.setdefault(found.key, found.candidates) == found.candidates, found.key


@pytest.mark.parametrize(("rows", "first"), [(513, 640), (640, 640), (641, 768), (1024, 1024)])
def test_a_large_range_of_batches_has_four_parts(rows, first):
    parts = [part.rows for part, _ in scaled_mm.TILINGS.choose_by_subrange(CALL._replace(rows=1024), "fp8", rows)]
    assert (parts[0], sorted(parts)) == (first, [640, 768, 896, 1024])


def test_tune_refuses_a_cpu(table):
    assert "needs a GPU" in run("tune", "--device", "cpu")
    assert not list(table.parent.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cupy", "nvidia"])
def test_tune_keeps_the_entries_of_other_shapes(table, backend, capsys, monkeypatch):
    monkeypatch.setenv("INFINIOPS_BACKEND", backend)
    monkeypatch.setattr("infiniops.bench.tuner.LEAST_GAIN", 0)
    for m in (1, 2):
        assert run("tune", "--workloads", "int8", "--m", m, "--n", 1024, "--k", 1024) == 0
    (written,) = table.parent.iterdir()
    assert torch.cuda.get_device_name() in written.read_text()
    assert list(tuning.read_table(written)[f"{backend}.scaled_mm"]) == ["int8 1x1024x1024", "int8 2x1024x1024"]
    assert "has 2 entries" in capsys.readouterr().out

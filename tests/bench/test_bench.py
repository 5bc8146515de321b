import csv
import re
import subprocess
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from operator_targets import runs
from support import A100, CPU, H100, relative_error

from infiniops.bench import WORKLOADS, ColdCopies, Entry, adapters, contenders, make_problem, time_calls
from infiniops.bench.cases.selection import select_cases
from infiniops.bench.cases.suite import built_in_suites, load_suite
from infiniops.bench.cases.workloads import Case
from infiniops.bench.contenders import LIBRARIES, Contender, Library, Role, all_contenders, select_contenders
from infiniops.bench.measure import timing
from infiniops.bench.measure.floor import Floor
from infiniops.bench.results.row import Row, Status
from infiniops.bench.results.tables import reason_lines, summary_lines, table_lines
from infiniops.bench.runner import run_case
from infiniops.cli import main
from infiniops.conformance import OPERATORS, implements
from infiniops.conformance.schemes import linear_call, reached_operators
from infiniops.formats.block_scales import spread
from infiniops.formats.schemes import FORMATS
from infiniops.runtime import discovery, dispatch

HOST = torch.device("cpu")
FLOOR = Floor(1.0, 10.0)
SMALL = {"groups": 3, "m": 5, "n": 192, "k": 256, "context": 20, "head_dim": 16}
SMALL |= {"heads": 6, "kv_heads": 2, "page_size": 3, "tokens": 7, "scheme": "w4a16"}
SMALL |= {"experts": 4, "top_k": 2, "hidden": 256, "intermediate": 128}
INT8 = Case.of("int8", SMALL)
SMALL_RUN = ["--device=cpu", "--workloads=int8", "--n=32", "--k=64", "--rounds=1", "--floor", "1", "10"]
EVERY_WORKLOAD = pytest.mark.parametrize(
    ("workload", "scheme"),
    [
        (name, scheme)
        for name, each in WORKLOADS.items()
        for scheme in (FORMATS if "scheme" in each.dimensions else [None])
    ],
)

VENDOR = """
from infiniops.backend import BASELINE, Backend, Implementation, Registry

BACKEND = Backend(__name__)
REGISTRY = Registry({"scaled_mm": Implementation(
    run=lambda call, operands, out: out.fill_(42),
    rank=lambda call: BASELINE - 2,
    declines=lambda call: "serves at most 8 rows" if call.rows > 8 else None,
)})
"""


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    """Use short replays and few copies. Calls go to `reference`, which has no kernels to build."""
    monkeypatch.setattr(timing, "_CPU_REPLAY_US", 10)
    monkeypatch.setattr("infiniops.bench.measure.cold_copies._ASSUMED_CACHE_BYTES", 1000)
    monkeypatch.setenv("INFINIOPS_BACKEND", "reference")


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    (tmp_path / "bench_vendor.py").write_text(VENDOR)
    monkeypatch.syspath_prepend(tmp_path)
    entry_point = EntryPoint("acme", "bench_vendor:BACKEND", "infiniops.backends")
    monkeypatch.setitem(discovery.installed_backends(), "acme", entry_point)
    yield
    dispatch.choose.cache_clear()


def bench(*arguments):
    """Run the command, and return its exit code or error message."""
    with patch.object(sys, "argv", ["infiniops", "bench", *map(str, arguments)]), pytest.raises(SystemExit) as exited:
        main()
    return exited.value.code


def run(case, names, device=HOST):
    return run_case(case, select_contenders(names, device), device, FLOOR, rounds=1)


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("hardware", [CPU, H100, A100], ids=str)
def test_every_implementation_is_a_contender_and_no_contender_claims_another(hardware, monkeypatch):
    monkeypatch.setattr(contenders, "describe_device", lambda device: hardware)
    backends = discovery.load_backends(hardware)
    in_dispatcher = {(name, each) for name in backends for each in OPERATORS if implements(backends[name], each)}
    in_benchmark = {
        (each.name, workload.operator)
        for each in all_contenders().values()
        for name, workload in WORKLOADS.items()
        if each.role is Role.OURS and each.name != "infiniops" and not each.declines(name, HOST)
    }
    assert in_benchmark == in_dispatcher


def test_every_adapter_is_registered_for_workloads_that_exist():
    assert {module.name for module in iter_modules(adapters.__path__)} == set(LIBRARIES)
    assert {name for library in LIBRARIES.values() for name in library.workloads} <= set(WORKLOADS)


@EVERY_WORKLOAD
def test_a_workload_calls_its_operator_and_agrees_with_its_reference(workload, scheme):
    case = Case.of(workload, SMALL | {"scheme": scheme})
    problem = case.make("cpu")
    called, operator = problem.describe(problem.entry()).operator, WORKLOADS[workload].operator
    assert called in ({linear_call(scheme).operator} if workload == "linear" else reached_operators(operator))
    ours, *others = run(case, ["infiniops", "pytorch", "bf16"])
    assert (ours.status, ours.note) == (Status.OK, "on reference")
    assert ours.error < 0.003
    assert not [row for row in others if row.status is Status.WRONG]
    assert (others[1].status is Status.OK) == (workload in LIBRARIES["bf16"].workloads)


@pytest.mark.gpu
@EVERY_WORKLOAD
def test_our_contenders_are_right_in_a_graph(workload, scheme, monkeypatch):
    monkeypatch.delenv("INFINIOPS_BACKEND")
    case = Case.of(workload, SMALL | {"head_dim": 64, "scheme": scheme})
    names = ["infiniops", *(name for name in ("cupy", "nvidia") if runs((name, "cuda"), WORKLOADS[workload].operator))]
    rows = run(case, names, torch.device("cuda", 0))
    assert [row.status for row in rows] == [Status.OK] * len(names), rows


def test_problems_are_seeded_and_count_their_work():
    first, second = (make_problem("int8", "cpu", m=2, n=8, k=32) for _ in range(2))
    assert torch.equal(first.reference(), second.reference())
    assert (first.flops, first.nbytes) == (1024, 2 * (32 + 4) + 8 * (32 + 4) + 2 * 8 * 2)
    assert make_problem("grouped_int8", "cpu", groups=5, m=2, n=8, k=32).nbytes == first.nbytes + 8 * (32 + 4)
    with pytest.raises(ValueError, match="unknown dimension 'groups'"):
        make_problem("int8", "cpu", groups=2, m=2, n=8, k=32)


@pytest.mark.parametrize(
    ("workload", "lengths", "pages", "keys", "key_bytes"),
    [
        ("decode_bf16", [256, 256], 32, 512, 32),
        ("decode_int8_dynamic", [256, 256], 32, 512, 16 + 4),
        ("decode_fp8_skewed", [256, 4], 17, 260, 16),
        ("decode_fp8_window", [256, 256], 4, 64, 16),
    ],
)
def test_decoding_holds_and_counts_only_what_is_live(workload, lengths, pages, keys, key_bytes):
    problem = make_problem(workload, "cpu", m=2, context=256, head_dim=16)
    assert (problem.seq_lens.tolist(), len(problem.key_cache)) == (lengths, pages)
    assert problem.nbytes == 2 * keys * 8 * key_bytes + 2 * problem.query.nbytes


def test_a_block_of_experts_counts_those_in_use_and_keeps_them_cold(monkeypatch):
    monkeypatch.setattr("infiniops.bench.measure.cold_copies._ASSUMED_CACHE_BYTES", 2**16)
    problem = make_problem("moe_w4a16", "cpu", m=1, experts=8, top_k=2, hidden=128, intermediate=128)
    assert problem.nbytes == 2 * 3 * 128 * 128 * 4.125 / 8 + 2 * (8 + 2) * 128
    entry = problem.entry()
    assert len(ColdCopies().calls(entry.function, entry.operands, entry.bytes_read)) == 5


def test_copies_overflow_the_cache_and_are_shared():
    weight, copies = torch.arange(250.0), ColdCopies()
    first, second = ([call() for call in copies.calls(torch.Tensor.data_ptr, [weight])] for _ in range(2))
    assert len(set(first)) == 4
    assert first == second
    assert all(call() for call in copies.calls(weight.equal, [weight]))


def test_time_calls_gives_the_median_of_interleaved_replays(monkeypatch):
    now, turns = [0.0], []

    def lasting(name, microseconds):
        def call():
            turns.append(name)
            now[0] += 1e-6 * microseconds * (50 if len(turns) == 12 else 1)

        return [call]

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    times = time_calls({"a": lasting("a", 20), "b": lasting("b", 30)}, "cpu", rounds=9)
    assert times == pytest.approx({"a": 20, "b": 30})
    assert set(zip(turns[-18::2], turns[-17::2], strict=True)) == {("a", "b"), ("b", "a")}


def test_only_right_peers_set_the_ratio(monkeypatch):
    def scaled(name, role, factor):
        return Contender(name, role, lambda problem: Entry(lambda exact: exact * factor, (problem.reference(),)))

    def crashes(problem):
        raise AssertionError("K is\ntoo small")

    entrants = [
        scaled("ours", Role.OURS, 1),
        scaled("right", Role.PEER, 1),
        scaled("slow", Role.PEER, 1),
        scaled("wrong", Role.PEER, 1.1),
        scaled("nan", Role.PEER, torch.nan),
        scaled("context", Role.CONTEXT, 1),
        Contender("crashes", Role.PEER, crashes),
    ]
    times = {"ours": 4.0, "right": 8.0, "slow": 16.0, "wrong": 1.0, "nan": 1.0, "context": 2.0}
    monkeypatch.setattr("infiniops.bench.runner.time_interleaved", lambda *args: times)
    rows = run_case(INT8, entrants, HOST, FLOOR)
    assert [row.peer_ratio for row in rows] == [2, 1, 0.5, None, None, 4, None]
    assert [row.status for row in rows] == ["ok", "ok", "ok", "wrong", "wrong", "ok", "failed"]
    problem, ours = INT8.make("cpu"), rows[0]
    assert ours.best_peer == "right"
    assert (ours.tflops, ours.gb_per_s) == pytest.approx((problem.flops / 4e6, problem.nbytes / 4e3))
    assert ours.floor_share == pytest.approx((1 + problem.nbytes / 1e4) / 4)
    assert ["WRONG" in line for line in table_lines(rows)] == [False, False, False, True, True, False]
    assert list(reason_lines(rows)) == ["- crashes (every case): AssertionError: K is too small"]


def _form(problem, note, factor):
    """An entry whose result is the reference times `factor`. With None, it raises."""
    return Entry(lambda exact: exact * factor, (problem.reference(),), note=note)


@pytest.mark.parametrize(
    ("factors", "status", "note"),
    [
        ({"slow": 1, "fast": 1.001, "fastest": 1.1}, Status.OK, "^fast$"),
        ({"slow": 1.1, "fast": 1.2}, Status.WRONG, "^fast$"),
        ({"slow": 1, "fast": None}, Status.OK, r"^slow \(1 of its forms failed: TypeError"),
        ({"slow": None, "fast": None}, Status.FAILED, "^TypeError"),
    ],
)
def test_a_peer_is_timed_in_its_fastest_right_form(factors, status, note, monkeypatch):
    def larger_results_are_faster(recordings, *args):
        return {name: 1 / float(each.replay().norm()) for name, each in recordings.items()}

    monkeypatch.setattr("infiniops.bench.runner.time_interleaved", larger_results_are_faster)
    peer = Contender("peer", Role.PEER, lambda problem: [_form(problem, *each) for each in factors.items()])
    [row] = run_case(INT8, [peer], HOST, FLOOR)
    assert row.status is status
    assert re.search(note, row.note)


def test_a_4_bit_weight_is_whole_without_its_zero_points():
    problem = make_problem("w4", "cpu", m=2, n=8, k=256)
    weight = (problem.codes().float() - 8) * problem.scales().T.repeat_interleave(128, dim=1)
    assert relative_error(problem.x.float() @ weight.T, problem.reference()) < 0.003


def test_the_summary_has_the_geometric_mean_and_the_worst():
    rows = [Row(Case("fp8", (m, 8, 8)), "ours", Status.OK, peer_ratio=ratio) for m, ratio in ((1, 8.0), (2, 0.5))]
    rows.append(Row(Case("fp8", (3, 8, 8)), "ours", Status.WRONG))
    cells = [cell.strip() for cell in list(summary_lines(rows, ["ours"]))[-1].split("|")]
    assert cells[1:7] == ["fp8", "ours", "2 of 3", "2.000", "0.500", "2x8x8"]


def test_a_plug_in_is_a_contender_and_its_wrong_result_fails_the_run(vendor, tmp_path):
    assert "acme" in [each.name for each in select_contenders([], HOST)]
    assert "1 of InfiniOps's own" in bench(*SMALL_RUN, "--m=1,16", "--contenders=acme", "--csv", tmp_path / "out.csv")
    wrong, declined = read_csv(tmp_path / "out.csv")
    assert (wrong["status"], declined["status"]) == ("wrong", "skipped")
    assert "serves at most 8 rows" in declined["note"]


def test_reference_runs_on_a_gpu_only_when_named():
    assert "reference" not in [each.name for each in select_contenders([], torch.device("cuda"))]
    assert [each.name for each in select_contenders(["reference"], torch.device("cuda"))] == ["reference"]


def test_a_peer_that_is_absent_or_broken_gives_the_reason(monkeypatch):
    monkeypatch.setitem(LIBRARIES, "absent", Library("no_such_package", ("int8",)))
    monkeypatch.setitem(LIBRARIES, "broken", Library("torch", ("int8",)))
    absent, broken, ours = run(INT8, ["absent", "broken", "infiniops"])
    assert absent.note == "is not installed"
    assert broken.note.startswith("failed to import (ModuleNotFoundError")
    assert ours.status is Status.OK


@pytest.fixture
def deepgemm():
    """The DeepGEMM adapter, with PyTorch definitions in place of its three kernels."""

    def dense(a, b, out, compiled_dims=""):
        assert a[1].stride(-2) == 1
        assert a[1].stride(-1) % 4 == 0
        n, k = b[0].shape[-2:]
        out.copy_(a[0].float() * spread(a[1], k) @ (b[0].float() * spread(b[1], n, k)).mT)

    def contiguous(a, b, out, group_of_row, compiled_dims):
        every = out.new_empty(len(b[0]), *out.shape)
        dense(a, b, every)
        out.copy_(every[group_of_row, torch.arange(len(out))])

    def masked(a, b, out, sizes, expected, compiled_dims):
        dense(a, b, out)
        out[torch.arange(out.shape[1]) >= sizes[:, None]] = torch.nan

    module = ModuleType("deep_gemm")
    module.__spec__, module.get_mk_alignment_for_contiguous_layout = ModuleSpec("deep_gemm", None), lambda: 128
    module.fp8_gemm_nt, module.m_grouped_fp8_gemm_nt_contiguous = dense, contiguous
    module.fp8_m_grouped_gemm_nt_masked, module.set_pdl = masked, lambda enabled: None
    with patch.dict(sys.modules, deep_gemm=module):
        sys.modules.pop("infiniops.bench.adapters.deepgemm", None)
        yield all_contenders()["deepgemm"]


@pytest.mark.parametrize("m", [5, 384])
@pytest.mark.parametrize("workload", LIBRARIES["deepgemm"].workloads)
def test_deepgemm_gets_equivalent_operands(deepgemm, workload, m):
    problem = Case.of(workload, SMALL | {"m": m}).make("cpu")
    plain, with_pdl = deepgemm.enter(problem)
    for entry in (plain, with_pdl):
        assert relative_error(entry.read(entry.function(*entry.operands)), problem.reference()) < 0.003


def test_the_built_in_suites_cover_every_workload():
    suites = {name: load_suite(name) for name in built_in_suites()}
    assert {case.workload for name in suites.keys() - {"quick"} for case in suites[name]} == set(WORKLOADS)
    assert {case.sizes["scheme"] for case in suites["quick"] if case.workload == "linear"} == set(FORMATS)
    assert all(case.sizes["m"] <= 16 and case.sizes["n"] * case.sizes["k"] >= 16e6 for case in suites["models"])


def test_the_documented_suite_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs/benchmark.md").read_text(encoding="utf-8")
    (tmp_path / "mine.yaml").write_text(re.search(r"```yml\n(.*?)```", page, re.S)[1])
    cases = load_suite(str(tmp_path / "mine.yaml"))
    assert len(cases) == 14
    assert (cases[1], cases[-1]) == (Case("int8", (16, 5120, 5120)), Case("decode_bf16", (8, 8192, 128)))


@pytest.mark.parametrize(
    ("workloads", "operators", "sizes", "expected"),
    [
        (["fp8"], [], {"m": [3], "k": [64]}, [f"fp8 3x{n}x64" for n in (6144, 4096, 28672)]),
        ([], ["scaled_mm"], {"m": [1], "n": [8], "k": [8]}, ["int8 1x8x8", "fp8 1x8x8"]),
        (["grouped_int8"], [], {"m": [2]}, ["grouped_int8 8x2x14336x4096", "grouped_int8 128x2x1536x2048"]),
        (["linear"], [], {"m": [1], "n": [8], "k": [16]}, [f"linear {scheme} 1x8x16" for scheme in FORMATS]),
        (["linear", "w4"], [], {"scheme": ["fp8"], "m": [1], "n": [8], "k": [8]}, ["linear fp8 1x8x8", "w4 1x8x8"]),
        ([], ["quantize_fp8"], {"m": [1]}, ["quantize_fp8 1x4096", "quantize_fp8 1x14336"]),
    ],
)
def test_flags_choose_the_cases(workloads, operators, sizes, expected):
    cases = select_cases(load_suite("llama3_8b"), workloads, operators, sizes)
    assert [f"{case.workload} {case.label}" for case in cases] == expected


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "a suite must not be missing or empty"),
        ("- int8", "expected keys with values"),
        ("- {workload: int8}", "did you mean 'workloads'"),
        ("- {m: 1}", "workloads must not be missing or empty"),
        ("- {workloads: int9, m: 1}", "did you mean 'int8'"),
        ("- {workloads: int8, m: 1, n: 8}", "int8 needs a size for k"),
        ("- {workloads: int8, m: [1, 2.5], n: 8, k: 8}", "m must be a whole number from 1 up, got 2.5"),
        ("- {workloads: int8, m: 1, m: 2}", "'m' appears twice"),
        ("- {workloads: int8, m: 1, shapes: [{m: 2}]}", "m is given both"),
        ("- {workloads: int8, groups: 1}", "groups is not a dimension of int8"),
        ("- {workloads: linear, scheme: [fp8, w4a17], m: 1, n: 8, k: 8}", "did you mean 'w4a16'"),
        ("- {workloads: linear, scheme: 4, m: 1, n: 8, k: 8}", "unknown scheme 4"),
        ("- {workloads: [", "while parsing"),
    ],
)
def test_a_mistake_in_a_suite_names_the_file_and_the_cause(tmp_path, text, says):
    (tmp_path / "mine.yaml").write_text(text)
    sentence = bench("--suite", tmp_path / "mine.yaml")
    assert "mine.yaml" in sentence
    assert says in sentence


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--suite=quik"], "did you mean 'quick'"),
        (["--suite=none.yaml"], "there is no suite file none.yaml"),
        (["--workloads=fp8_blok"], "did you mean 'fp8_block'"),
        (["--operators=scaledmm"], "did you mean 'scaled_mm'"),
        (["--contenders=infiniops,deep_gemm"], "did you mean 'deepgemm'"),
        (["--scheme=w4a17"], "did you mean 'w4a16'"),
        (["--workloads=int8", "--scheme=fp8"], "scheme is not a dimension of int8"),
        (["--m=1,0"], "m must be a whole number from 1 up, got 0"),
        (["--k=4k"], "k must be a whole number from 1 up, got '4k'"),
        (["--workloads=int8", "--groups=4"], "groups is not a dimension of int8"),
        (["--suite=models", "--workloads=grouped_fp8"], "grouped_fp8 needs a size for groups"),
        (["--device=cuda:99"], "needs a GPU that is not there"),
        (["--floor", "1", "0"], "a bandwidth in GB/s above 0"),
        (["--plot=times.jpg"], "must end in .png or .svg"),
        (["--plot=nowhere/times.png"], "cannot write nowhere/times.png"),
        (["--csv=."], "cannot write ."),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("earlier.csv").write_text("kept")
    assert says in bench("--csv=earlier.csv", *arguments)
    assert not capsys.readouterr().out
    assert Path("earlier.csv").read_text() == "kept"


def test_a_plot_needs_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`bench` extra" in bench("--plot", tmp_path / "times.png")


def test_a_run_gives_a_table_a_csv_and_a_plot(tmp_path, capsys):
    outputs = "--csv", tmp_path / "times.csv", "--plot", tmp_path / "times.svg"
    assert bench(*SMALL_RUN[:-3], "--m=1,4", "--contenders=infiniops,pytorch,cupy", *outputs) == 0
    rows, printed = read_csv(tmp_path / "times.csv"), capsys.readouterr().out
    assert [(row["shape"], row["status"]) for row in rows] == [
        (shape, status) for shape in ("1x32x64", "4x32x64") for status in ("ok", "ok", "skipped")
    ]
    assert float(rows[0]["peer_ratio"]) == pytest.approx(float(rows[1]["us"]) / float(rows[0]["us"]), rel=1e-4)
    assert "- cupy (every case): runs only on an NVIDIA GPU" in printed
    assert re.search(r"\| int8 +\| infiniops +\| +2 of 2", printed)
    assert ">pytorch</text>" in (tmp_path / "times.svg").read_text(encoding="utf-8")


def test_a_scheme_is_part_of_the_shape_in_the_csv_and_the_plot(tmp_path):
    outputs = "--csv", tmp_path / "times.csv", "--plot", tmp_path / "times.svg"
    chosen = "--workloads=linear", "--scheme=w4a8,fp8", "--m=2", "--contenders=infiniops"
    assert bench(SMALL_RUN[0], *SMALL_RUN[2:], *chosen, *outputs) == 0
    rows = [(row["shape"], row["status"]) for row in read_csv(tmp_path / "times.csv")]
    assert rows == [("w4a8 2x32x64", "ok"), ("fp8 2x32x64", "ok")]
    assert "scheme w4a8, n 32, k 64" in (tmp_path / "times.svg").read_text(encoding="utf-8")


def test_an_interrupt_keeps_what_was_measured(tmp_path):
    measured = run(INT8, ["infiniops"])
    with patch.object(sys.modules["infiniops.cli.bench"], "run_case", side_effect=[measured, KeyboardInterrupt]):
        assert bench(*SMALL_RUN, "--m=5,6", "--csv", tmp_path / "times.csv", "--plot", tmp_path / "times.png") != 0
    assert [row["shape"] for row in read_csv(tmp_path / "times.csv")] == [INT8.label]
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_importing_the_command_imports_no_peer_or_backend():
    code = "import sys, torch; before = set(sys.modules); import infiniops.cli; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "infiniops.bench.contenders" in imported
    unwanted = ("infiniops.bench.adapters", "infiniops_backends", "matplotlib", "triton", "cupy", "numba")
    assert not [name for name in imported if name.startswith(unwanted)]

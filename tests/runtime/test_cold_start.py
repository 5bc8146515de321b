"""A new process, in which nothing is imported, chosen or compiled yet."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import GPU_TARGETS, target

# Four operator calls on ones, each of which gives 4096. Making their operands runs no operator.
OPERATOR_CALLS = """
import sys, torch, infiniops
device = sys.argv[1]
codes, one = torch.ones(4096, 4096, dtype=torch.int8, device=device), torch.ones(1, device=device)
weight = infiniops.W4Weight.from_codes(9 * codes[:64], one.expand(64, 32), group_size=128)
keys = torch.ones(1, 1024, 1, 64, device=device).half()
lengths, table = torch.full((40,), 1024, device=device), torch.zeros(40, 1, dtype=torch.int32, device=device)

def run_operators(x):
    m = x.shape[0]
    query = x[:, None, :64]
    return torch.cat([
        infiniops.scaled_mm(x.char(), codes.T, one, one, out_dtype=x.dtype),
        infiniops.linear_w8a8i8(x, codes[:64], one),
        infiniops.linear_w4(x, weight),
        4096 * query[:, 0] * infiniops.attention_decode(query, keys, keys, lengths[:m], table[:m])[:, 0],
    ], dim=1)
"""


def printed_by(code, where, **environment):
    backend, device = where
    environment = os.environ | environment | {"INFINIOPS_BACKEND": backend or ""}
    ran = subprocess.run([sys.executable, "-c", code, device], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.split()


@pytest.mark.parametrize("where", GPU_TARGETS)
def test_the_first_calls_may_be_inside_a_capture(where):
    code = """
x, graph = torch.ones(7, 4096, device=device).half(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = run_operators(x)
for value in (1, 2):
    x.fill_(value)
    graph.replay()
    print(*y.unique().tolist())
"""
    assert printed_by(OPERATOR_CALLS + code, where) == ["4096.0", "8192.0"]


@pytest.mark.parametrize("where", [target(None, "cpu"), target(None, "cuda")])
def test_the_first_calls_may_be_compiled(where):
    code = """
compiled = torch.compile(run_operators, fullgraph=True, backend="aot_eager")
for m, stance in ((32, "default"), (33, "fail_on_recompile")):
    x = torch.ones(m, 4096, device=device).half()
    torch._dynamo.maybe_mark_dynamic(x, 0)
    with torch.compiler.set_stance(stance):
        print(*compiled(x).unique().tolist())
"""
    assert printed_by(OPERATOR_CALLS + code, where) == ["4096.0", "4096.0"]


@pytest.mark.parametrize("where", [target("cpu", "cpu"), *GPU_TARGETS])
def test_processes_share_an_empty_kernel_cache_without_nvcc(where, tmp_path):
    count = 8 if "cuda" in where else 2  # Numba takes seconds in each.
    code = f"""
import multiprocessing, sys, torch, infiniops
from concurrent.futures import ProcessPoolExecutor

def gemm(_):
    codes, one = torch.ones(1, 64, dtype=torch.int8, device=sys.argv[1]), torch.ones(1, device=sys.argv[1])
    together.wait(300)
    return infiniops.scaled_mm(codes, codes.T, one, one).item()

forking = multiprocessing.get_context("fork")  # Forking lets them share one import of PyTorch.
together = forking.Barrier({count})
with ProcessPoolExecutor({count}, forking) as pool:
    print(*pool.map(gemm, range({count})))
"""
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    caches = dict.fromkeys(("INFINIOPS_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"), str(tmp_path))
    assert printed_by(code, where, PATH=os.pathsep.join(folders), **caches) == ["64.0"] * count
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize("where", [target(None, "cpu")])
def test_forked_workers_run_after_their_parent_has_started_threads(where):
    """The float GEMM starts PyTorch's threads, and the layers start Numba's."""
    code = """
import multiprocessing, torch, infiniops
torch.set_num_threads(2)
layers, x = [kind(512, 512) for kind in (infiniops.nn.LinearW4, infiniops.nn.LinearW8A8)], torch.randn(2, 512)

def run(_):
    return [(torch.ones(512, 512) @ torch.ones(512, 512)).sum().item(), *(layer(x).tolist() for layer in layers)]

expected = run(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(run, range(2)).get(300) == [expected] * 2, torch.get_num_threads())
"""
    assert printed_by(code, where) == ["True", "2"]


@pytest.mark.parametrize("where", GPU_TARGETS)
def test_threads_make_their_first_calls_at_once(where):
    code = """
import threading
from concurrent.futures import ThreadPoolExecutor
x, together = torch.ones(7, 4096, device=device).half(), threading.Barrier(4)

def run(_):
    together.wait()
    return torch.stack([run_operators(x) for _ in range(3)])

print(*torch.stack([*ThreadPoolExecutor(4).map(run, range(4))]).unique().tolist())
"""
    assert printed_by(OPERATOR_CALLS + code, where) == ["4096.0"]


@pytest.mark.parametrize("where", GPU_TARGETS)
def test_threads_make_their_first_calls_while_another_records_a_graph(where):
    code = """
import gc
from concurrent.futures import ThreadPoolExecutor
x, graph = torch.ones(7, 4096, device=device).half(), torch.cuda.CUDAGraph()
twos = 2 * x
with torch.cuda.graph(graph, capture_error_mode="thread_local"), ThreadPoolExecutor(3) as pool:
    others = [pool.submit(run_operators, twos) for _ in range(9)]
    y = run_operators(x)
gc.collect()
graph.replay()
print(*y.unique().tolist(), *torch.stack([each.result() for each in others]).unique().tolist())
"""
    assert printed_by(OPERATOR_CALLS + code, where) == ["4096.0", "8192.0"]

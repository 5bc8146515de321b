"""`infiniops bench --llama-bench`, on a tiny shape and with scripts in place of llama.cpp's programs."""

import struct
import sys

import pytest
import torch
from cli.test_cli import run

from infiniops.bench.llama_cpp import comparison, ours
from infiniops.bench.llama_cpp.shapes import Shape
from infiniops.bench.llama_cpp.theirs import write_model

TINY = Shape(layers=2, hidden=64, intermediate=96, heads=4, kv_heads=2, vocabulary=128)


@pytest.fixture
def llama_bench(tmp_path, monkeypatch):
    """It reports 2000 tokens/s for a prompt and 100 for decoding, and 1 more for Q4_0."""
    monkeypatch.setattr(comparison, "SHAPES", {"tiny": TINY})
    programs = {
        "llama-quantize": "assert open(sys.argv[1], 'rb').read(4) == b'GGUF'\n"
        "open(sys.argv[2], 'w').write(sys.argv[3])",
        "llama-bench": "given = dict(zip(sys.argv[1::2], sys.argv[2::2]))\n"
        f"assert given['-t'] == '{torch.get_num_threads()}'\n"
        "rate = {('512', '0'): 2000, ('0', '64'): 100}[given['-p'], given['-n']]\n"
        "print(json.dumps([{'avg_ts': rate + (open(given['-m']).read() == 'Q4_0')}]))",
    }
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!{sys.executable} -S\nimport json, sys\n{code}\n")
        (tmp_path / name).chmod(0o755)
    return tmp_path / "llama-bench"


def test_the_table_has_both_rates_and_their_ratio(llama_bench, capsys, monkeypatch):
    monkeypatch.chdir(llama_bench.parent)
    assert run("bench", "--llama-bench", "./llama-bench", "--rounds", 1) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("tiny")]
    assert [(*row[1:4], row[5]) for row in rows] == [
        ("w8a8", "Q8_0", "decoding", "100.0"),
        ("w8a8", "Q8_0", "prompt", "2000.0"),
        ("w4a16", "Q4_0", "decoding", "101.0"),
        ("w4a16", "Q4_0", "prompt", "2001.0"),
    ]
    for *_, own, other, ratio in rows:
        assert float(ratio) == pytest.approx(float(own) / float(other), abs=0.01)


def test_each_fault_is_named(llama_bench):
    assert "no other option but --rounds" in run("bench", "--llama-bench", llama_bench, "--m", 4)
    assert "is not a program" in run("bench", "--llama-bench", llama_bench.parent)
    llama_bench.with_name("llama-quantize").write_text("#!/bin/sh\necho the disk is full >&2; exit 3")
    assert "failed with status 3: the disk is full" in run("bench", "--llama-bench", llama_bench)
    llama_bench.with_name("llama-quantize").unlink()
    assert "needs llama.cpp's llama-quantize" in run("bench", "--llama-bench", llama_bench)


def test_both_models_have_the_same_matrices(tmp_path):
    model = ours.build_model(TINY, "w4a16")
    layers = [each for each in model.modules() if hasattr(each, "quantized_weight")]
    assert [each.scheme for each in layers] == ["w4a16"] * 14 + ["w8a8"]
    assert len({each.weight_codes.data_ptr() for each in layers[:-1]}) == 14
    write_model(file := tmp_path / "model.gguf", TINY)
    data, norms = file.read_bytes(), 5
    assert struct.unpack_from("<4sIQ", data) == (b"GGUF", 3, len(layers) + norms)
    header = len(data) - 2 * sum(each.in_features * each.out_features for each in layers) - 4 * norms * TINY.hidden
    assert header % 32 == 0 and 0 < header - data.index(b"blk.1.ffn_norm.weight") < 96

"""The plug-in's entry point, which needs no vLLM to be tested."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REGISTER = f"import runpy, sys; runpy.run_path({str(ROOT / 'plugins/vllm/__init__.py')!r})['register']()"


def run(program, switch, cwd):
    environment = os.environ | {"INFINIOPS_VLLM": switch}
    return subprocess.run([sys.executable, "-c", program], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("switch", ["", "0"])
def test_without_the_variable_it_imports_nothing_heavy(tmp_path, switch):
    ran = run(f"{REGISTER}; print(sorted({{'infiniops', 'torch', 'vllm'}} & sys.modules.keys()))", switch, tmp_path)
    assert ran.stdout == "[]\n", ran.stderr


def test_another_value_is_refused(tmp_path):
    assert run(REGISTER, "yes", tmp_path).stderr.endswith("INFINIOPS_VLLM must be 0 or 1, got 'yes'\n")


def test_a_vllm_with_other_interfaces_stops_it_with_one_sentence(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '9.0'")
    assert run(REGISTER, "1", tmp_path).stderr.splitlines()[-1] == (
        "RuntimeError: The InfiniOps plug-in supports vLLM 0.26 and 0.36, and vLLM 9.0 has no "
        "vllm.model_executor.kernels.linear.MPLinearKernel, so install a supported version or unset INFINIOPS_VLLM."
    )
